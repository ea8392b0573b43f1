"""`checks` on Paddock itself."""

import ast
import re
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

from checks.config.settings import read_settings
from checks.context import read_run_context
from checks.core.change import PullRequest
from checks.core.paths import PathSet
from tests.checks.generated import generated
from tests.checks.repo import ROOT
from tests.checks.steps.compare.helpers import assert_tests_notice_the_change
from tests.regression.defects import DEFECTS

SETTINGS = read_settings(ROOT, None)


@pytest.mark.parametrize("command", ["checks", "engine"])
def test_version(command):
    printed = subprocess.check_output([Path(sys.executable).with_name(command), "--version"], text=True)
    assert printed == f"{command} {version('paddock')}\n"


@pytest.mark.parametrize(("name", "text"), generated().items(), ids=list(generated()))
def test_a_generated_file_is_current(name, text):
    assert (ROOT / name).read_text() == text, "run `make generated`"


def test_every_trigger_path_of_the_policy_exists():
    files = SETTINGS.repository.list_files()
    patterns = [pattern.lstrip("!") for suite in SETTINGS.policy.suites.values() for pattern in suite.paths]
    assert [pattern for pattern in patterns if not any(map(PathSet([pattern]).__contains__, files))] == []


def test_the_engines_tests_are_seen_to_import_all_of_it():
    """Or a change to the server, which they only start, would not select them."""
    work = read_run_context(SETTINGS, "HEAD", PullRequest())
    modules = [path for path in work.project.files if path.startswith("engine/") and path.endswith(".py")]
    assert [
        path for path in modules if "tests/engine/server/running.py" not in work.import_graph.importers([path])
    ] == []


def copy_engine(repo):
    shutil.copytree(ROOT / "engine", repo.path / "engine")  # with its bytecode, which `checks` would not write
    shutil.copytree(ROOT / "tests/regression", repo.path / "tests/regression", ignore=shutil.ignore_patterns("*.pyc"))
    names = (".gitignore", "checks.toml", "pyproject.toml", "tests/__init__.py")
    return repo.write({name: (ROOT / name).read_text() for name in names})


def planted_defects():
    for defect in DEFECTS:
        marks = () if defect.name == "one-mla-shape-for-all-layers" else pytest.mark.full
        yield pytest.param(defect, id=defect.name, marks=marks)


@pytest.mark.parametrize("defect", list(planted_defects()))
def test_a_planted_defect_selects_its_suite_and_fails_by_name(repo, defect, monkeypatch):
    monkeypatch.setenv("PYTEST_ADDOPTS", "-k 'not paddle and not logits_match'")  # the slowest cases add nothing here
    copy_engine(repo).start({})
    source = (repo.path / defect.path).read_text()
    assert source.count(defect.correct) == 1
    repo.commit({defect.path: source.replace(defect.correct, defect.planted)}, "[Optimization] Simplify")

    assert repo.checks("plan").suites[defect.suite]["reason"] == f"its paths include `{defect.path}`"
    result = repo.run_tests("--suite", defect.suite, "--skip", "measure")
    suite = result.suites[defect.suite]
    assert (result.code, result["verdict"], suite["status"]) == (1, "fail", "failed")
    assert suite["failed"][0].startswith(f"tests/regression/{defect.suite}/")
    assert any(defect.on_a_model in test for test in suite["failed"])
    assert suite["failed"][0].rpartition("::")[2] in repo.cli("show").out


# Each suite has one file that tests the engine's configuration without a model.
CONFIG_TESTS = {
    "mtp_budget": "test_step_budget.py",
    "tp_kv_shard": "test_shard_plan.py",
    "mla_shape": "test_cache_layout.py",
}


@pytest.mark.full
@pytest.mark.parametrize("defect", DEFECTS, ids=[defect.name for defect in DEFECTS])
def test_the_fix_of_a_defect_gets_a_test_when_its_own_tests_are_gone(repo, defect):
    copy_engine(repo)
    correct = (repo.path / defect.path).read_text()
    repo.write({defect.path: correct.replace(defect.correct, defect.planted).encode()})
    test_file = f"tests/regression/{defect.suite}/{CONFIG_TESTS[defect.suite]}"
    for file in (repo.path / test_file).parent.glob("test_*.py"):
        if file != repo.path / test_file:
            file.unlink()
    repo.write({test_file: without_failing_tests(repo, test_file).encode()})
    repo.start({}).write({defect.path: correct.encode()})

    result = repo.review(
        ["proof", "compare"], "--suite", defect.suite, "--skip", "measure", "--title", "[BugFix] Fix the defect"
    )
    assert not any(test["evidence"] for test in result["proof"])
    assert_tests_notice_the_change(repo, result, defect.path)
    print(result["input_search"], result["suggested_tests"]["patch"])


def without_failing_tests(repo, path):
    command = [sys.executable, "-m", "pytest", "-rf", "--tb=no", path]
    output = subprocess.run(command, cwd=repo.path, capture_output=True, text=True).stdout
    failing = set(re.findall(r"^FAILED \S+::(\w+)", output, re.MULTILINE))
    assert failing, output
    source = (repo.path / path).read_text()
    lines = source.splitlines(keepends=True)
    for node in reversed(ast.parse(source).body):
        if isinstance(node, ast.FunctionDef) and node.name in failing:
            del lines[min(part.lineno for part in [node, *node.decorator_list]) - 1 : node.end_lineno]
    return "".join(lines)

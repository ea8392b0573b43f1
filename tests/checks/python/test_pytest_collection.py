"""The predicted test files are those that `pytest --collect-only` lists."""

import json
import subprocess
import sys

import pytest

from checks.core.test_id import TestId

TEST = "def test_it(): pass\n"
DOCTEST = ">>> 1\n1\n"
MODULE_WITH_DOCTEST = f'"""\n{DOCTEST}"""\n'
TREE = {
    "a/test_a.py": TEST,
    "a/a_test.py": TEST,
    "a/check_a.py": MODULE_WITH_DOCTEST + TEST,
    "a/deep/test_deep.py": TEST,
    "a/build/test_built.py": TEST,
    "a/.hidden/test_hidden.py": TEST,
    "a/test_guide.txt": DOCTEST,
    "a/guide.rst": DOCTEST,
    "b/test_b.py": TEST,
    "b/module.py": MODULE_WITH_DOCTEST,
}
TOX_SELECTS_A = {"tox.ini": "[pytest]\ntestpaths = a\n"}


def collected_by_pytest(folder, *args):
    command = [sys.executable, "-m", "pytest", "--collect-only", "-q", *args]
    listing = subprocess.check_output(command, cwd=folder, text=True)
    return sorted({TestId(line).path for line in listing.splitlines() if "::" in line})


@pytest.mark.parametrize(
    "files",
    [
        {},
        # pytest takes the first file that has a section for it, and its own files even if they are empty.
        TOX_SELECTS_A,
        TOX_SELECTS_A | {"pytest.ini": ""},
        TOX_SELECTS_A | {"pytest.ini": "[pytest]\n"},
        TOX_SELECTS_A | {".pytest.ini": "[pytest]\ntestpaths = b\n"},
        TOX_SELECTS_A | {"pytest.toml": "[pytest]\ntestpaths = ['b']\n", "pytest.ini": ""},
        TOX_SELECTS_A | {"pyproject.toml": "[tool.pytest.ini_options]\n"},
        TOX_SELECTS_A | {"pyproject.toml": "[tool.pytest]\ntestpaths = ['b']\n"},
        TOX_SELECTS_A | {"pyproject.toml": "[tool.ruff]\n"},
        {"tox.ini": "[tox]\n", "setup.cfg": "[tool:pytest]\ntestpaths =\n    b\n    a/deep\n"},
        {"pytest.ini": "[pytest]\nTESTPATHS = b\n"},
        {"pytest.ini": "[DEFAULT]\ntestpaths = b\n[pytest]\n"},
        {"pytest.ini": "[pytest]\ntestpaths = */deep\n"},
        {"pytest.ini": "[pytest]\ntestpaths = absent\n"},
        {"pytest.ini": "[pytest]\npython_files = check_*.py deep/*.py\n"},
        {"pytest.ini": "[pytest]\nnorecursedirs = deep\n"},
        {"pytest.ini": "[pytest]\naddopts = --doctest-modules --doctest-glob '*.rst'\n"},
    ],
    ids=lambda files: " ".join(f"{name}:{text}" for name, text in files.items()),
)
def test_the_settings_select_the_same_files(repo, files):
    repo.start(TREE | files)
    assert repo.checks("plan", "--all").selected == collected_by_pytest(repo.path)


@pytest.mark.parametrize("targets", [["a/deep", "b"], ["a/build"], ["a/check_a.py"]], ids=" ".join)
def test_a_suites_targets_select_the_same_files(repo, targets):
    repo.start(TREE | TOX_SELECTS_A | {"checks.toml": f"suites.tests.tests = {json.dumps(targets)}"})
    assert repo.checks("plan", "--all").selected == collected_by_pytest(repo.path, *targets)


def test_the_settings_may_lie_above_the_project(repo):
    settings = "[pytest]\npython_files = check_*.py\ntestpaths = b\n"
    repo.start(TREE | {"pytest.ini": settings, "checks.toml": "root = 'a'"})
    assert repo.checks("plan", "--all").selected == collected_by_pytest(repo.path / "a")


def test_files_that_the_project_ignores_are_predicted_needlessly_and_still_do_not_run(repo):
    repo.start(TREE | {"pytest.ini": "[pytest]\naddopts = --ignore a\n"})
    assert set(repo.checks("plan", "--all").selected) > set(collected_by_pytest(repo.path)) == {"b/test_b.py"}
    assert repo.run_tests("--all").suites["tests"]["passed"] == 1


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"pytest.ini": "[pytest]\nnonsense\n"}, "pytest.ini, line 2"),
        ({"pytest.ini": "[pytest]\naddopts = -k 'open\n"}, "No closing quotation"),
        ({"pyproject.toml": "tool.pytest = 3\n"}, "`tool.pytest` must be a table"),
    ],
)
def test_settings_that_pytest_cannot_read_are_refused_with_the_cause(calc, files, cause):
    assert cause in calc.write(files).checks("plan").refusal

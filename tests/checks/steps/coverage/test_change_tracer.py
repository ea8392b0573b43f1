"""By default a run measures only the change. Its patch coverage must equal what coverage.py finds with `--all`."""

import random
import subprocess

import pytest

from tests.checks.python.conftest import find_python
from tests.checks.repo import Repo
from tests.checks.steps.coverage.control_flow import MODULE, TESTS

EXCEPTION_GROUPS = """
def groups(error):
    try:
        raise ExceptionGroup("group", [error])
    except* KeyError:
        kind = "key"
    except* OSError:
        kind = "system"
    return kind


groups(KeyError())
"""


def change_some_lines(repo, share, seed=0, module=MODULE):
    """Commit a version of the module in which `share` of the lines end with a comment, and then remove the comments."""
    generator = random.Random(seed)
    lines = [f"{line}  # old" if generator.random() < share else line for line in module.splitlines()]
    repo.start({"flow.py": "\n".join(lines) + "\n", "tests/test_flow.py": TESTS})
    repo.write({"flow.py": module})


def patch_coverage(repo, *options):
    result = repo.checks("run", *options)
    assert result["verdict"] == "pass", result["findings"]
    (file,) = result["coverage"]["files"]
    return {key: file[key] for key in ("hit", "partial", "missed")}


def assert_equals_coverage_py(repo, *options):
    measured = patch_coverage(repo, *options)
    assert measured == patch_coverage(repo, "--all", *options)
    return measured


@pytest.mark.parametrize("share", [1, 0.2])
def test_patch_coverage_equals_that_of_coverage_py(repo, share):
    change_some_lines(repo, share)
    assert all(assert_equals_coverage_py(repo).values())


def test_code_that_cannot_get_probes_is_measured_by_coverage_py(repo):
    change_some_lines(repo, 1, module=MODULE + EXCEPTION_GROUPS)
    assert all(assert_equals_coverage_py(repo).values())


@pytest.mark.full
def test_the_workers_of_xdist_are_measured(repo):
    change_some_lines(repo, 1)
    expected = patch_coverage(repo)
    repo.write({"pytest.ini": "[pytest]\naddopts = -p xdist -n 2\n"})
    assert patch_coverage(repo) == expected


@pytest.mark.full
@pytest.mark.parametrize("version", ["3.10", "3.11", "3.12", "3.13", "3.14"])
def test_patch_coverage_equals_that_of_coverage_py_on_each_python(tmp_path, version):
    python = tmp_path / "env/bin/python"
    subprocess.run([find_python([version]), "-m", "venv", tmp_path / "env"], check=True)
    subprocess.run([python, "-m", "pip", "install", "-q", "pytest", "coverage"], check=True)
    for seed, share in enumerate([1, 0.5, 0.1, 0.1, 0.1]):
        project = Repo.create(tmp_path / f"project-{seed}")
        change_some_lines(project, share, seed)
        assert assert_equals_coverage_py(project, "--python", python)["hit"]


def test_the_tests_run_without_a_trace_function(calc):
    calc.append("calc/add.py", "\n\nZERO = 0\n")
    calc.write({"tests/test_speed.py": "import sys\n\n\ndef test_no_tracer():\n    assert sys.gettrace() is None\n"})
    result = calc.checks("run")
    assert result["verdict"] == "pass" and result.rules("tests") == []
    assert result["coverage"]["patch"]["hits"] == 1


def test_figures_that_were_not_measured_are_left_out(calc):
    calc.append("calc/add.py", "\n\nZERO = 0\n")
    coverage = calc.checks("run")["coverage"]
    assert (coverage["project"], coverage["comparison"]) == (None, "patch-only")
    assert [part["project"] for part in coverage["files"] + coverage["flags"]] == [None, None]
    for format_name in "text", "markdown", "html":
        shown = calc.cli("show", "--format", format_name).out
        assert "Changed statements" in shown and "Whole project" not in shown


@pytest.mark.parametrize(
    "settings",
    [{"checks.toml": "[coverage]\nproject = true\n"}, {"pytest.ini": "[pytest]\naddopts = -p pytest_cov --cov=calc\n"}],
    ids=["policy", "pytest-cov"],
)
def test_the_whole_project_is_measured_if_it_asks_for_that(calc, settings):
    calc.write(settings).append("calc/add.py", "\n\nZERO = 0\n")
    assert calc.checks("run")["coverage"]["project"]["hits"] == 5


UNUSUAL_USES = {
    "os.sep is replaced": """
        import lib, unittest.mock

        def test_it():
            with unittest.mock.patch("os.sep", ":"):
                lib.one()
    """,
    "the file is generated again": """
        import os, shutil

        def test_it():
            os.replace(shutil.copy("lib.py", "new.py"), "lib.py")
            __import__("lib").one()
    """,
    "a test runs it as a script": "import runpy\ndef test_it(): runpy.run_path('lib.py')['one']()",
    "an older thread runs it as a script": """
        import runpy
        from concurrent.futures import ThreadPoolExecutor

        NAMES = ThreadPoolExecutor().submit(runpy.run_path, "lib.py").result()

        def test_it(): NAMES["one"]()
    """,
    "it is a pytest plugin": "pytest_plugins = ['lib']\ndef test_it(): __import__('lib').one()",
}


@pytest.mark.parametrize("use", UNUSUAL_USES)
def test_a_changed_file_is_measured_however_it_runs(calc, use):
    result = calc.write({"lib.py": "def one():\n    return 1\n", "test_lib.py": UNUSUAL_USES[use]}).checks("run")
    assert (result["verdict"], result.rules("tests-"), result.lacking) == ("pass", [], {"lib.py": ([], [])})

"""pytest runs in the right environment, whatever the project's layout, settings and plugins."""

import os
import shutil

import pytest

from tests.checks.repo import CALC, COMMAND, Repo
from tests.checks.runner.helpers import run_test_file


def test_xdist_workers_report_failures_crashes_and_coverage(calc):
    calc.commit({"checks.toml": "suites.tests.args = '-p xdist -n 2'"}, "Policy")
    calc.write({"tests/test_bad.py": "import os\ndef test_fail(): assert 0\ndef test_die(): os._exit(1)\n"})
    result = calc.write({"calc/add.py": "def add(a, b):\n    return b + a\n"}).checks("run")
    assert sorted(result.suites["tests"]["failed"]) == ["tests/test_bad.py::test_die", "tests/test_bad.py::test_fail"]
    assert (result.suites["tests"]["passed"], result.lacking) == (2, {"calc/add.py": ([], [])})
    assert " -m pytest -p xdist tests/test_bad.py::" in result.suites["tests"]["rerun"]  # two tests need no workers


@pytest.mark.parametrize(
    "settings",
    [
        "addopts = -p no:cacheprovider\nfilterwarnings = error",
        "addopts = -x --strict-config -q --import-mode=importlib",
        "addopts = -p pytest_cov --cov=calc --cov-report=xml --cov-fail-under=100",
    ],
    ids=["no cache", "strict", "pytest-cov"],
)
def test_the_projects_own_pytest_settings_do_not_get_in_the_way(repo, settings):
    repo.start(CALC | {"pytest.ini": f"[pytest]\n{settings}\n"}).append("calc/add.py", "X = 1\n")
    result = repo.checks("run")
    assert (result.code, result.lacking) == (0, {"calc/add.py": ([], [])})
    assert repo.git("status", "--short") == "M calc/add.py"


def test_a_project_may_have_a_package_called_checks_and_need_not_be_installed(repo):
    repo.start({"src/checks/__init__.py": "", "tests/test_it.py": "import checks\ndef test_it(): assert checks.MINE\n"})
    result = repo.write({"src/checks/__init__.py": "MINE = True\n"}).checks("run")
    assert (result.suites["tests"]["passed"], result.lacking) == (1, {"src/checks/__init__.py": ([], [])})


def test_an_object_that_poses_as_a_module_does_not_break_the_plugin(repo):
    test = "import sys\nclass Lib: __slots__, __class__ = (), type(sys)\ndef test_it(): sys.modules['lib'] = Lib()\n"
    assert run_test_file(repo, test).suites["tests"]["status"] == "passed"


def test_tests_do_not_inherit_the_git_variables_that_a_hook_sets(repo, monkeypatch):
    repo.start({"README.md": ""}).write(
        {"test_it.py": "import os\ndef test_it(): assert 'GIT_DIR' not in os.environ\n"}
    )
    monkeypatch.setenv("GIT_DIR", str(repo.path / ".git"))
    assert repo.run_tests().suites["tests"]["passed"] == 1


def calc_in_folder(folder):
    """Return the sample project with its package moved into `folder`."""
    return {path.replace("calc/", f"{folder}/calc/"): text for path, text in CALC.items()}


@pytest.mark.parametrize(
    ("folder", "settings"),
    [
        ("code", {"setup.cfg": "[options]\npackage_dir =\n    = code\n"}),
        ("code", {"setup.py": "setup(package_dir={'': 'code'})\n"}),
        ("packages/calc/src", {"packages/calc/pyproject.toml": ""}),
    ],
)
def test_a_declared_source_folder_is_on_the_import_path(repo, folder, settings):
    assert repo.start(calc_in_folder(folder) | settings).run_tests("--all").suites["tests"]["passed"] == 2


def test_a_folder_that_would_hide_the_standard_library_is_not_guessed_to_be_a_source_root(repo):
    assert repo.start(CALC | {"lib/argparse.py": "raise SystemExit(9)\n"}).checks("run", "--all").code == 0


def test_a_suite_that_imports_an_old_installed_copy_fails(repo, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Repo(tmp_path / "site").write(CALC).path))
    repo.start(calc_in_folder("odd")).write({"odd/calc/add.py": "def add(a, b):\n    return 0\n"})
    result = repo.run_tests()
    assert (result.code, result.findings("tests-foreign")[0]["path"]) == (1, "odd/calc/add.py")


@pytest.mark.parametrize(
    "files",
    [
        {"test_fill.py": "def test_fill(tmp_path): (tmp_path / 'large').write_bytes(bytes(2 << 20))\n"},
        {"large.bin": bytes(2 << 20), "test_new.py": "def test_new(): pass\n"},
    ],
    ids=["during the tests", "while copying"],
)
def test_a_full_disk_is_an_ordinary_error(repo, tmp_path, files):
    small = tmp_path / "small"
    small.mkdir()
    script = 'mount -t tmpfs -o size=1m tmpfs "$TMPDIR" && exec "$@"'
    on_small_disk = ["unshare", "-Urm", "sh", "-c", script, "sh"]
    env = os.environ | {"TMPDIR": str(small)}
    if not shutil.which("unshare") or repo.spawn("true", command=on_small_disk, env=env).code:
        pytest.skip("this machine cannot mount a small disk in a user namespace")
    repo.start(CALC).write(files)
    result = repo.spawn("run", "--skip", "analyse,coverage", command=[*on_small_disk, *COMMAND], env=env)
    assert "No space left on device" in result.refusal

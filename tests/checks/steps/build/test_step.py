"""The policy's `build`, on a real C extension."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.checks.repo import CALC

EXTENSION = """
#include <Python.h>
static PyObject *limit(PyObject *self, PyObject *args) { return PyLong_FromLong(11); }
static PyMethodDef methods[] = {{"limit", limit, METH_NOARGS}, {NULL}};
static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "fast", NULL, -1, methods};
PyMODINIT_FUNC PyInit_fast(void) { return PyModule_Create(&module); }
"""
COMPILE = (
    "cc -shared -fPIC -I$(python -c 'import sysconfig as s; print(s.get_path(\"include\"))') pkg/fast.c -o pkg/fast.so"
)
PROJECT = {
    "pkg/__init__.py": "",
    "pkg/fast.c": EXTENSION,
    "test_fast.py": "from pkg import fast\n\n\ndef test_imports():\n    assert fast.limit()\n",
    ".gitignore": "*.so\n*.egg-info\nbuild\n",
}
FIX = {
    "pkg/fast.c": EXTENSION.replace("11", "10"),
    "test_limit.py": "from pkg import fast\n\n\ndef test_limit():\n    assert fast.limit() == 10\n",
}
needs_compiler = pytest.mark.skipif(not shutil.which("cc"), reason="this machine has no C compiler")


def prove(repo, *options):
    return repo.review(["proof"], "--title", "Fix the limit", "--skip", "coverage,lint", *options)


@needs_compiler
def test_a_fix_in_c_gets_a_real_proof(repo):
    repo.start(PROJECT | {"checks.toml": f"build = '''{COMPILE}'''"}).write(FIX)
    result = prove(repo)
    assert (result.code, result.rules()) == (0, [])
    assert [(test["test"], test["evidence"], test["message"]) for test in result["proof"]] == [
        ("test_limit.py::test_limit", "assertion", "assert 11 == 10")
    ]


@pytest.mark.full
@needs_compiler
def test_a_build_that_installs_the_project_leaves_the_real_environment_with_the_head(repo, tmp_path):
    python = tmp_path / "env/bin/python"
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "env"], check=True)
    subprocess.run([python, "-m", "pip", "install", "-q", "pytest", "setuptools>=70"], check=True)
    extensions = "[Extension('pkg.fast', ['pkg/fast.c'])]"
    setup = f"from setuptools import *\nsetup(name='pkg', packages=['pkg'], ext_modules={extensions})"
    repo.start(PROJECT | {"setup.py": setup, "checks.toml": 'build = "pip install --no-build-isolation -e ."'}).write(
        FIX
    )
    assert [test["evidence"] for test in prove(repo, "--python", python)["proof"]] == ["assertion"]
    code = "import pkg.fast as fast; print(fast.limit(), fast.__file__)"
    limit, file = subprocess.check_output([python, "-c", code], cwd=tmp_path, text=True).split()
    assert (limit, Path(file).parent) == ("10", repo.path / "pkg")


@needs_compiler
def test_a_base_that_does_not_build_makes_the_proof_inconclusive(repo):
    repo.start(PROJECT | {"pkg/fast.c": EXTENSION + "oops", "checks.toml": f"build = '''{COMPILE}'''"}).write(FIX)
    result = prove(repo)
    assert result.rules() == [("proof-unknown", "warning")]
    assert "the build failed there" in result["findings"][0]["message"]
    assert "error" in (repo.path / ".git/checks/logs/build/base.log").read_text()


def test_a_failed_build_blocks_and_nothing_runs_on_the_old_one(repo):
    policy = 'build = "echo fast.c:3:1: error: expected a name; exit 2"\ncommands.other = "true"'
    result = repo.start(CALC | {"checks.toml": policy}).append("calc/add.py", "X = 1\n").checks("run", "--skip", "lint")
    assert (result.code, result.rules("build-"), result.rules("command-")) == (1, [("build-failed", "error")], [])
    assert "expected a name" in result["findings"][0]["message"]
    assert (result["suites"][0]["status"], result["commands"][0]["status"]) == ("skipped", "skipped")
    assert repo.run_tests("--skip", "build,lint").code == 0

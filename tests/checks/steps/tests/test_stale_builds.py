"""Tests that ran on an old build of compiled source say nothing about the change."""

import os
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest

SOURCE = """
    #include <Python.h>
    static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_limits"};
    PyMODINIT_FUNC PyInit__limits(void) {
        PyObject *module = PyModule_Create(&definition);
        PyModule_AddIntConstant(module, "LIMIT", 11);
        return module;
    }
"""
TEST = "from fast._limits import LIMIT\ndef test_limit():\n    assert LIMIT {}\n"
FILES = {".gitignore": "*.so\n", "fast/__init__.py": "", "fast/_limits.c": SOURCE, "test_it.py": TEST.format("> 0")}
FIX = {"fast/_limits.c": SOURCE.replace("11", "10")}


def build(repo, folder):
    """Compile the extension module into `folder`."""
    include = Path(sysconfig.get_path("include"))
    if not shutil.which("cc") or not (include / "Python.h").exists():
        pytest.skip("this needs a C compiler and Python's headers")
    binary = folder / f"_limits{sysconfig.get_config_var('EXT_SUFFIX')}"
    subprocess.run(["cc", "-shared", "-fPIC", f"-I{include}", repo.path / "fast/_limits.c", "-o", binary], check=True)


def prove(repo):
    return repo.review(["proof"], "--title", "Fix the limit", "--skip", "coverage")


@pytest.mark.parametrize("test", ["> 0", "== 10"], ids=["passing", "failing"])
def test_an_old_build_makes_the_verdict_incomplete_and_the_proof_unknown_until_it_is_rebuilt(repo, test):
    build(repo.start(FILES), repo.path / "fast")
    result = prove(repo.write(FIX | {"test_it.py": TEST.format(test)}))
    assert (result.code, result["verdict"]) == (2, "incomplete")
    assert [finding["path"] for finding in result.findings("tests-stale-build")] == ["fast/_limits.c"]
    assert result.rules("proof-") == [("proof-unknown", "warning")]

    build(repo, repo.path / "fast")
    result = prove(repo)
    assert (result.code, result.rules("tests-"), result.rules("proof-")) == (0, [], [("proof-unknown", "warning")])
    assert result["proof"] == []  # the changed test must not be said to pass on the base


def test_the_imported_build_counts_although_it_is_installed_elsewhere_and_another_is_newer(repo, tmp_path):
    repo.start(FILES | {"fast/__init__.py": f"__path__.append({str(tmp_path)!r})\n"})
    build(repo, tmp_path)
    repo.write(FIX)
    (repo.path / "build").mkdir()
    build(repo, repo.path / "build")
    assert repo.run_tests()["verdict"] == "incomplete"


@pytest.mark.parametrize(
    ("changed", "binary", "verdict"),
    [
        ("calc/shared.h", "build/libcalc.so", "incomplete"),
        ("calc/inner.pxd", "calc/other.so", "incomplete"),
        ("calc/unused.py", "calc/unused.abi3.so", "incomplete"),
        ("calc/unused.py", "calc/other.so", "pass"),
        ("tests/sample.c", "calc/other.so", "pass"),
        ("calc/kernel.c", "build/env/lib/other.so", "pass"),
    ],
)
def test_which_binaries_belong_to_a_changed_file(calc, changed, binary, verdict):
    calc.write({".gitignore": "*.so\nbuild/\n", "build/env/pyvenv.cfg": "", binary: "", changed: "\n"})
    os.utime(calc.path / binary, (0, 0))
    assert calc.run_tests()["verdict"] == verdict

"""Experiments run in forks of one pytest where that is safe. The oracle is the same run with new processes only."""

import subprocess
import sys

import pytest

from checks.runner.fork_server import ForkServerClient
from checks.runner.forked_experiments import ForkedExperiments
from checks.runner.variants import VariantRunner
from tests.checks.python.conftest import find_python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the fork server runs only on Linux")

BASE = """
def clamp(value):
    return value


def scale(value):
    return value
"""
HEAD = """
def clamp(value):
    if value < 0:
        return 0
    return value


def scale(value):
    return value * 2
"""
TESTS = """
from lib import clamp, scale


def test_clamp():
    assert clamp(-1) == 0


def test_scale():
    assert scale(2) == 4
"""


def evidence(repo, *options):
    result = repo.review(["proof", "mutants"], "--title", "Fix it", *options)
    survivors = sorted(result.findings("mutant-"), key=lambda finding: finding["line"])
    proof = sorted(result["proof"], key=lambda test: test["test"])
    return proof, result["mutants"], survivors, result.findings("proof-")


@pytest.fixture
def compare(repo, monkeypatch):
    """Return a function that checks a fix both ways, and counts the servers and new processes of the first way."""

    def run_both_ways(tests=TESTS, head=HEAD, base=BASE, files=None, options=()):
        repo.start({"lib.py": base} | (files or {})).write({"lib.py": head, "test_lib.py": tests})
        counts = {"servers": 0, "new processes": 0}

        def counted(method, kind):
            def wrapper(*args):
                counts[kind] += 1
                return method(*args)

            return wrapper

        with monkeypatch.context() as patch:
            patch.setattr(ForkServerClient, "start", counted(ForkServerClient.start, "servers"))
            patch.setattr(VariantRunner, "run", counted(VariantRunner.run, "new processes"))
            forked = evidence(repo, *options)
        monkeypatch.setattr(ForkedExperiments, "run", lambda *args: None)
        assert forked == evidence(repo, *options)
        proof, mutants, _, _ = forked
        assert any(test["evidence"] for test in proof) and mutants["caught"]
        return counts

    return run_both_ways


def test_one_pytest_serves_the_proof_and_every_mutant(compare):
    assert compare() == {"servers": 1, "new processes": 0}


FORKS_SAFELY = {
    "a decorated function and a closure": {
        "base": "def wrap(f):\n    return lambda v: f(v)\n" + BASE.replace("def ", "@wrap\ndef "),
        "head": "def wrap(f):\n    return lambda v: f(v)\n" + HEAD.replace("def ", "@wrap\ndef "),
    },
    "a file that the import wrote": {
        "tests": TESTS.replace("scale(2)", "scale(int(FILE.read_text())) + (FILE.unlink() or 0)")
        + "import pathlib, tempfile\nFILE = pathlib.Path(tempfile.mkdtemp(), 'two')\nFILE.write_text('2')\n"
    },
    "a seed that the import set": {
        "tests": TESTS.replace("== 4", "== 4 and random.getstate() == STATE")
        + "import random\nrandom.seed(1)\nSTATE = random.getstate()\n"
    },
    "a hook that cleans up after the session": {
        "tests": TESTS.replace("== 4", "== 4 and conftest.FOLDER.is_dir()") + "import conftest\n",
        "files": {
            "conftest.py": "import pathlib, tempfile\nFOLDER = pathlib.Path(tempfile.mkdtemp())\n"
            "def pytest_sessionfinish(): FOLDER.rmdir()\n"
        },
    },
    "a child process that imports the module": {
        "tests": TESTS.replace("scale(2) == 4", "scale(0) == 0 and check_output([executable, '-c', CODE]) == b'4\\n'")
        + "from subprocess import check_output\nfrom sys import executable\nCODE = 'import lib; print(lib.scale(2))'\n"
    },
    "a mutant that hangs": {
        "head": HEAD.replace("    return value * 2", "    while value < 2: pass\n    return value * 2")
    },
    "a project that uses xdist": {"files": {"pytest.ini": "[pytest]\naddopts = -p xdist -n 2\n"}},
}


@pytest.mark.full
@pytest.mark.parametrize("case", FORKS_SAFELY)
def test_a_fork_gives_the_result_of_a_new_process(compare, case):
    assert compare(**FORKS_SAFELY[case]) == {"servers": 1, "new processes": 0}


@pytest.mark.full
@pytest.mark.parametrize("version", ["3.13", "3.14"])
def test_a_fork_may_move_a_class_that_knows_its_own_line(compare, tmp_path, version):
    python = tmp_path / "env/bin/python"
    subprocess.run([find_python([version]), "-m", "venv", tmp_path / "env"], check=True)
    subprocess.run([python, "-m", "pip", "install", "-q", "pytest", "coverage"], check=True)
    moved_class = "\n\nclass Box:\n    size = 10\n"
    reads_class = "\n\ndef test_box():\n    import inspect, lib\n    assert 'size' in inspect.getsource(lib.Box)[:20]\n"
    counts = compare(TESTS + reads_class, HEAD + moved_class, BASE + moved_class, options=["--python", python])
    assert counts == {"servers": 1, "new processes": 0}


def with_result_computed_on_import(code):
    """The test only looks at a value that `code` computed during collection, which a fork would not compute again."""
    return TESTS.replace("scale(2) == 4", "scale(0) == 0 and RESULT == 4") + code


NEEDS_NEW_PROCESS = {
    "called during collection": {"tests": with_result_computed_on_import("RESULT = scale(2)\n")},
    "called on import": {
        "base": BASE + "RESULT = scale(2)\n",
        "head": HEAD + "RESULT = scale(2)\n",
        "tests": with_result_computed_on_import("from lib import RESULT\n"),
    },
    "compiled from its source": {
        "tests": with_result_computed_on_import(
            "import inspect\nnames = {}\nexec(inspect.getsource(scale), names)\nRESULT = names['scale'](2)\n"
        )
    },
    "rewritten by an import hook": {
        "base": BASE + "def check(value): assert value\n",
        "head": HEAD + "def check(value): assert value\n",
        "files": {"conftest.py": "import pytest\npytest.register_assert_rewrite('lib')\n"},
    },
    "a changed default": {"head": HEAD.replace("scale(value)", "scale(value, factor=2)").replace("* 2", "* factor")},
    "a changed docstring": {"head": HEAD.replace("    if value", '    """Return at least zero."""\n    if value')},
    "a generator that exists already": {
        "head": HEAD.replace("return value * 2", "yield value * 2"),
        "base": BASE.removesuffix("return value\n") + "yield value\n",
        "tests": TESTS.replace("scale(2)", "next(VALUES)") + "VALUES = scale(2)\n",
    },
    "a check at the end of the session": {
        "tests": TESTS.replace("assert scale(2) == 4", "conftest.RESULTS.append(scale(2))") + "import conftest\n",
        "files": {
            "conftest.py": "RESULTS = []\ndef pytest_sessionfinish(session):\n"
            "    if 2 in RESULTS and not session.testsfailed: session.exitstatus = 1\n"
        },
    },
    "a thread": {
        "tests": TESTS.replace("scale(2)", "POOL.submit(scale, 2).result()")
        + "from concurrent.futures import ThreadPoolExecutor\nPOOL = ThreadPoolExecutor(1)\nPOOL.submit(int).result()\n"
    },
    "an open file": {
        "tests": TESTS.replace("scale(2)", "scale(int(FILE.read()))") + "FILE = open('two.txt')\n",
        "files": {"two.txt": "2"},
    },
    "shared memory": {
        "tests": TESTS.replace("scale(2)", "MEMORY.find(b'x') + MEMORY.write(b'x') + scale(2)")
        + "import mmap\nMEMORY = mmap.mmap(-1, 1)\n"
    },
    "a remembered process ID": {
        "tests": TESTS.replace("== 0", "== 0\n    assert os.getpid() == PID") + "import os\nPID = os.getpid()\n"
    },
}
QUICK_CASES = ("called during collection", "a remembered process ID")


@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=[] if case in QUICK_CASES else [pytest.mark.full]) for case in NEEDS_NEW_PROCESS]
)
@pytest.mark.full
def test_a_new_process_is_used_where_a_fork_would_differ(compare, case):
    assert compare(**NEEDS_NEW_PROCESS[case])["new processes"]

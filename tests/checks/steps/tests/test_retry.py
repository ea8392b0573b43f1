"""Failed tests are run again, which finds flaky tests and tests that only coverage.py breaks."""

import pytest

from tests.checks.runner.helpers import PASSING, plain_pytest_passes

NEEDS_FOLDER = """
    import os
    def test_save(): open("out/result", "w").close()
    def test_clean(): os.makedirs("out", exist_ok=True)
"""


def test_a_test_that_passes_on_retry_blocks_and_is_labelled(repo):
    result = repo.start(PASSING).write({"test_it.py": NEEDS_FOLDER}).checks("run")
    suite = result.suites["tests"]
    assert (result.code, result.rules("tests-")) == (1, [("tests-flaky", "error")])
    assert suite["failed"] == suite["flaky"] == ["test_it.py::test_save"]


def test_a_test_that_only_the_coverage_tracer_breaks_passes(repo, tmp_path):
    repo.start(PASSING).write({"test_it.py": "import sys\ndef test_it(): assert sys.gettrace() is None\n"})
    result = repo.checks("run", "--all")
    assert (plain_pytest_passes(repo, tmp_path), result.code, result.suites["tests"]["passed"]) == (True, 0, 2)
    assert result.rules("tests-") == [("tests-untraced", "note")]


# Each of these sends a changed function's code through `marshal`, which the probes on Python 3.11 make impossible.
BREAK_UNDER_PROBES = {
    "one test": {"test_it.py": "import lib\ndef test_it(): lib.check()\n"},
    "many tests": {
        "test_it.py": "import lib, pytest\n@pytest.mark.parametrize('n', range(60))\ndef test_it(n): lib.check()\n"
    },
    "collection": {"test_it.py": "import lib\nlib.check()\ndef test_it(): pass\n"},
    "conftest": {"conftest.py": "import lib\nlib.check()\n"},
    "crash": {
        "test_it.py": "import lib, os\ndef test_it():\n    try: lib.check()\n    except ValueError: os._exit(3)\n"
    },
}
READS_ITS_BYTECODE = "import marshal\ndef check():\n    marshal.dumps(check.__code__)\n    return True\n"


@pytest.mark.parametrize(
    "case",
    [pytest.param(case, marks=[] if case == "collection" else [pytest.mark.full]) for case in BREAK_UNDER_PROBES],
)
def test_code_that_the_change_tracer_breaks_passes_and_is_measured_by_coverage_py(repo, tmp_path, case):
    repo.start(PASSING).write({"lib.py": READS_ITS_BYTECODE} | BREAK_UNDER_PROBES[case])
    result = repo.checks("run")
    assert (plain_pytest_passes(repo, tmp_path), result.code) == (True, 0)
    assert result.lacking == {"lib.py": ([], [])}


def test_a_collection_error_that_only_the_first_run_has_still_blocks(repo):
    test = "import os\nis_first = not os.path.exists('out')\nos.makedirs('out', exist_ok=True)\nassert not is_first\n"
    result = repo.start(PASSING).write({"test_it.py": test + "def test_it(): pass\n"}).checks("run")
    assert (result["verdict"], result.suites["tests"]["failed"]) == ("fail", ["test_it.py"])


def test_a_failure_in_every_second_run_is_not_blamed_on_the_tracer(repo):
    conftest = """
        import pathlib

        lock = pathlib.Path("db.lock")
        if lock.exists():
            lock.unlink()
            raise RuntimeError("stale lock")
        lock.touch()
    """
    assert repo.start(PASSING).write({"conftest.py": conftest, "db.lock": ""}).checks("run")["verdict"] == "fail"

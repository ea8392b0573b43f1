"""Failed tests are run again, which finds flaky tests and tests that only coverage.py breaks."""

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
    result = repo.checks("run")
    assert (plain_pytest_passes(repo, tmp_path), result.code, result.suites["tests"]["passed"]) == (True, 0, 2)
    assert result.rules("tests-") == [("tests-untraced", "note")]

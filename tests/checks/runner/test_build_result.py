"""Each way in which real pytest can end is reported as what it is."""

import pytest

from tests.checks.repo import CALC
from tests.checks.runner.helpers import run_test_file


def test_a_failing_teardown_fails_its_test(repo):
    result = run_test_file(
        repo, "import pytest\n@pytest.fixture\ndef f():\n    yield\n    1 / 0\ndef test_a(f): pass\n"
    )
    assert (result.suites["tests"]["failed"], result.suites["tests"]["passed"]) == (["test_it.py::test_a"], 0)


@pytest.mark.parametrize(
    ("path", "code", "line", "error"),
    [
        ("tests/test_bad.py", "x = 1\nimport absent\n", 2, "No module named 'absent'"),
        ("calc/add.py", "def add(:\n", 1, "SyntaxError"),
        ("tests/conftest.py", "x = 1\nraise ValueError('no')\n", 2, "ValueError: no"),
    ],
)
def test_a_collection_error_is_reported_as_one(calc, path, code, line, error):
    result = calc.write({path: code}).checks("run")
    (finding,) = result.findings("tests-")
    assert (result.code, result.suites["tests"]["status"]) == (1, "error")
    assert (finding["rule"], finding["path"], finding["line"]) == ("tests-collection", path, line)
    assert error in finding["message"]


@pytest.mark.parametrize(
    ("code", "expected_text"),
    [
        ("ctypes.string_at(0)", "SIGSEGV"),
        ("os.kill(os.getpid(), 9)", "SIGKILL"),
        ("os._exit(0)", "exit 0"),
        ("pytest.exit('bye', 0)", "exit 0"),
    ],
)
def test_a_crash_is_reported_with_the_test_that_was_running(repo, code, expected_text):
    result = run_test_file(
        repo,
        f"import ctypes, os, pytest\ndef test_a(): pass\ndef test_b(): {code}\ndef test_c(): pass\n",
        with_coverage=True,
    )
    (finding,) = result.findings("tests-")
    assert (result.code, result.suites["tests"]["status"], finding["rule"]) == (1, "error", "tests-crash")
    assert finding["message"] == f"pytest crashed in `test_it.py::test_b` ({expected_text})."


def test_no_tests_is_an_error_and_not_a_pass(repo):
    result = run_test_file(repo, "x = 1\n")
    assert (result.code, result.suites["tests"]["status"]) == (1, "error")
    assert result.rules("tests-") == [("tests-none", "error")]


def test_a_suite_whose_tests_were_all_skipped_is_incomplete(repo):
    result = run_test_file(repo, "import pytest\ndef test_a(): pytest.skip('needs a card')\n")
    assert (result.code, result["verdict"], result.suites["tests"]["status"]) == (2, "incomplete", "skipped")
    assert "needs a card" in result.findings("tests-skipped")[0]["message"]


@pytest.mark.parametrize(
    ("suite", "expected_text"), [("args = '--nonsense'", "--nonsense"), ("tests = 'absent'", "not found: absent")]
)
def test_arguments_that_pytest_refuses_are_quoted(repo, suite, expected_text):
    result = run_test_file(repo, "def test_a(): pass\n", suite)
    assert result.code == 1
    assert expected_text in result.findings("tests-crash")[0]["message"]


def test_a_run_that_a_plugin_fails_is_not_called_a_crash(repo):
    repo.start(CALC | {"conftest.py": "def pytest_sessionfinish(session):\n    session.exitstatus = 1\n"})
    assert "pytest stopped the suite" in repo.run_tests("--all").findings("tests-crash")[0]["message"]

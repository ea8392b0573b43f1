"""How the result of a pytest run becomes a suite's status and its observations."""

from dataclasses import replace

import pytest

from checks.core.messages import NameList
from checks.core.report import SuiteResult
from checks.core.test_id import TestId
from checks.runner.pytest_result import PytestResult, ShadowedImport, TestFailure
from checks.steps.tests.observations import observe_absent_hardware, observe_run
from checks.steps.tests.suite_result import suite_status

PASSING_RESULT = PytestResult("finished", "exit 0", seconds=1, passed=1)


def observations_with(**changed_fields):
    return list(observe_run("unit", replace(PASSING_RESULT, **changed_fields), timeout=60))


def failure_at_line_3(test, **fields):
    return TestFailure(TestId(test), False, message="assert 0", path="a.py", line=3, detail="", **fields)


@pytest.mark.parametrize(
    "fault", [{"ending": "timeout"}, {"shadowed_imports": (ShadowedImport("a.py", "a", "/lib/a.py"),)}]
)
def test_passes_count_for_nothing_in_a_run_that_did_not_finish_or_tested_another_copy(fault):
    assert suite_status(PASSING_RESULT) == "passed"
    assert suite_status(replace(PASSING_RESULT, **fault)) == "error"


def test_cases_that_fail_at_one_line_make_one_finding_and_a_flaky_case_makes_another():
    failures = (
        failure_at_line_3("a.py::test[0]"),
        failure_at_line_3("a.py::test[1]"),
        failure_at_line_3("a.py::test[2]", passed_on_retry=True),
    )
    failed, flaky = observations_with(failures=failures)
    assert (failed.rule, failed.facts["tests"]) == ("tests-failed", NameList(["test[0]", "test[1]"], limit=1))
    assert (flaky.rule, flaky.facts["tests"]) == ("tests-flaky", NameList(["test[2]"], limit=1))


@pytest.mark.parametrize(("unfinished_tests", "case"), [((TestId("a.py::test"),), "in-test"), ((), "message")])
def test_a_timeout_names_a_test_only_if_one_was_running(unfinished_tests, case):
    (observation,) = observations_with(ending="timeout", unfinished_tests=unfinished_tests)
    assert observation.case == case


def test_absent_hardware_is_named_in_capitals():
    suite = SuiteResult(name="a", status="skipped", reason="", absent_hardware="gpu")
    (observation,) = observe_absent_hardware([suite])
    assert (observation.rule, observation.facts["label"]) == ("tests-hardware", "GPU")

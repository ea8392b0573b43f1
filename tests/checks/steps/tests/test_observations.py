"""What a suite's run means."""

from dataclasses import replace

import pytest

from checks.core.report import SuiteResult
from checks.runner.pytest_result import PytestResult, ShadowedImport, TestFailure
from checks.steps.tests.review import review_hardware, review_run, status
from tests.checks.explain.logs import words

RUN = PytestResult("finished", "exit 0", 1, passed=1)


def found(**changes):
    return list(review_run("unit", replace(RUN, **changes), 60))


@pytest.mark.parametrize(
    "fault", [{"ending": "timeout"}, {"shadowed_imports": (ShadowedImport("a.py", "a", "/lib/a.py"),)}]
)
def test_passes_count_for_nothing_in_a_run_that_did_not_finish_or_tested_another_copy(fault):
    assert (status(RUN), status(replace(RUN, **fault))) == ("passed", "error")


def test_the_rows_that_fail_at_one_line_make_one_finding_and_a_flaky_one_another():
    first, second, third = (TestFailure(f"a.py::test[{n}]", False, "assert 0", "a.py", 3, "") for n in range(3))
    third = replace(third, passed_on_retry=True)
    assert [(seen.rule, words().render(seen.facts["tests"])) for seen in found(failures=(first, second, third))] == [
        ("tests-failed", "`test[0]` and 1 more"),
        ("tests-flaky", "`test[2]`"),
    ]


def test_a_hang_is_laid_at_a_test_only_if_one_was_running():
    assert [found(ending="timeout", unfinished_tests=running)[0].case for running in (("t",), ())] == [
        "in-test",
        "message",
    ]


def test_absent_hardware_is_named_as_people_write_it():
    (seen,) = review_hardware([SuiteResult(name="a", status="skipped", reason="", absent_hardware="gpu")])
    assert (seen.rule, seen.facts["label"]) == ("tests-hardware", "GPU")

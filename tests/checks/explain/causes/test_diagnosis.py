"""What is reported when the step that failed shows no error, or when no step failed."""

import pytest

from tests.checks.explain.logs import (
    EARLY_ERROR,
    NOISE,
    explain,
    github_job,
    github_step,
)

FAILED = "FAILED a.py::test_x - assert 0\n"


def test_a_silent_step_is_named_and_no_earlier_error_is_blamed():
    found = explain(github_job(github_step("./configure", EARLY_ERROR), github_step("test -f out.bin", code=1)))
    assert found.kind == "exit"
    assert "`test -f out.bin`" in found.cause
    assert "zstd" not in found.excerpt.text


def test_of_silent_steps_the_one_that_ended_the_job_is_named_and_not_its_clean_up():
    assert "`./ci`" in explain(github_job(github_step("./ci", code=1), github_step("docker rm db", code=1))).cause


def test_a_silent_step_is_not_worth_a_rerun():
    assert not explain(github_job(github_step("./ci", code=1))).rerun


def test_a_failure_that_a_later_step_reports_is_traced_back():
    tests = github_step("./ci || echo BAD=1 >> $GITHUB_ENV", "FAILED test_a.py::test_x - assert 1 == 2\n")
    found = explain(
        github_job(tests, github_step("./upload", NOISE), github_step("./verdict", "Unit tests failed\n", 8))
    )
    assert found.cause == "`test_a.py::test_x` failed: `assert 1 == 2`"


@pytest.mark.parametrize(("lines", "kind"), [(5, "test-failure"), (6, "exit")])
def test_only_a_step_that_does_next_to_nothing_is_taken_to_report_an_earlier_failure(lines, kind):
    assert (
        explain(github_job(github_step("./ci", FAILED), github_step("./verdict", "working\n" * lines, 1))).kind == kind
    )


@pytest.mark.parametrize(
    "log",
    [
        github_job(github_step("./configure", EARLY_ERROR)),
        f"{EARLY_ERROR}Job succeeded\n",
        f"{EARLY_ERROR}Finished: SUCCESS\n",
        f"{EARLY_ERROR}Done. Your build exited with 0.\n",
        NOISE,
    ],
)
def test_a_job_that_passed_has_no_cause(log):
    found = explain(log)
    assert (found.kind, found.rerun) == ("none", False)


def test_a_log_that_just_stops_is_a_lost_runner():
    found = explain(github_job(github_step("./configure", EARLY_ERROR), github_step("./ci", NOISE), ended=False))
    assert (found.kind, found.rerun) == ("cut-off", True)
    assert "building part 59" in found.cause


def test_a_tool_that_only_gives_up_has_still_failed():
    assert explain(f"{NOISE}make: *** [Makefile:2: all] Error 1\n").kind == "exit"

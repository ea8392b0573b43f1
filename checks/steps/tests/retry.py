"""Runs failed tests again, to find those that are flaky and those that fail only because coverage is measured.

A test that passes on retry is labelled, but it remains a failure: the first run may have left behind the file that
makes the second one pass. The exception is a test that measuring coverage breaks. It passes twice without the
tracer and then fails with the tracer again, so plain pytest passes it, and so does `checks`.
"""

from collections.abc import Sequence
from dataclasses import replace

from checks.core.messages import MessageCatalog
from checks.core.temporary import temporary_folder
from checks.core.test_id import TestId
from checks.runner.invocation import TestFilter
from checks.runner.progress import extra_run_progress
from checks.runner.pytest_result import PytestResult, TestFailure
from checks.runner.run_pytest import run_pytest
from checks.runner.tracer import Tracer
from checks.runner.variants import SuiteRun

MAX_RETRIED_TESTS = 50  # flakiness does not cause more failures than this


def retry_failures(
    suite_run: SuiteRun, failed_tests: Sequence[TestId], tracer: Tracer | None, say: MessageCatalog
) -> PytestResult:
    """Return the run's result, updated with what retrying `failed_tests` showed. `tracer` is the one the run had."""
    result = suite_run.result
    if result.ending != "finished" or not failed_tests or len(failed_tests) > MAX_RETRIED_TESTS:
        return result
    alone = run_again(suite_run, TestFilter.of(failed_tests), None, say)
    passed_alone = alone.passed_among(failed_tests)
    if not passed_alone:
        return result

    # A test that passes only when it runs alone is broken by the tests before it, which is an ordinary failure.
    untraced = run_again(suite_run, suite_run.invocation.test_filter, None, say)
    passed_twice = untraced.passed_among(passed_alone)

    broken_by_tracer: list[TestId] = []
    if tracer and passed_twice and untraced.complete:
        traced = run_again(suite_run, TestFilter.of(passed_twice), tracer, say)
        broken_by_tracer = [failure.test for failure in traced.failures if failure.test in passed_twice]

    failures = []
    for failure in result.failures:
        if failure.test not in broken_by_tracer:
            failures.append(replace(failure, passed_on_retry=failure.test in passed_twice))
    if broken_by_tracer:
        all_broken = (*result.broken_by_tracer, *broken_by_tracer)
        return replace(with_earlier_failures(untraced, failures), broken_by_tracer=all_broken)
    return replace(result, failures=tuple(failures))


def with_earlier_failures(result: PytestResult, earlier_failures: Sequence[TestFailure]) -> PytestResult:
    """Return `result` with the failures of an earlier run added, so that a test which failed in either run fails."""
    failures = {failure.test: failure for failure in earlier_failures}
    for failure in result.failures:
        failures.setdefault(failure.test, failure)
    outcomes = {test: outcome for test, outcome in result.outcomes.items() if test not in failures}
    passed_count = list(outcomes.values()).count("passed")
    return replace(result, failures=tuple(failures.values()), outcomes=outcomes, passed=passed_count)


def run_again(suite_run: SuiteRun, test_filter: TestFilter, tracer: Tracer | None, say: MessageCatalog) -> PytestResult:
    invocation = replace(suite_run.invocation, test_filter=test_filter, enforce_cov_fail_under=False)
    invocation = invocation.with_timeout(suite_run.rerun_timeout)
    with temporary_folder() as run_folder, extra_run_progress(invocation.name, "again", say) as show_progress:
        return run_pytest(invocation, run_folder, tracer, show_progress)

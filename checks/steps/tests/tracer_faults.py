"""Finds out whether measuring coverage is what caused a collection error, a crash, or very many failed tests.

A library that reads bytecode or the trace function can cause any of these. retry.py deals with a few failed tests by
the same rule: the tracer is at fault if the failure is absent from two runs without it, and comes back with it.
"""

from dataclasses import replace

from checks.core.messages import MessageCatalog
from checks.core.test_id import TestId
from checks.runner.invocation import TestFilter
from checks.runner.pytest_result import PytestResult
from checks.runner.tracer import Tracer
from checks.runner.variants import SuiteRun
from checks.steps.tests.retry import MAX_RETRIED_TESTS, run_again, with_earlier_failures

_SAMPLE_SIZE = 5
_RUNS_WITHOUT_TRACER = 2  # one would excuse a failure that happens in every second run


def excuse_tracer_faults(suite_run: SuiteRun, tracer: Tracer, say: MessageCatalog) -> PytestResult:
    """Return the result of a run without `tracer` if that is what broke the run, and otherwise the run's own result."""
    result = suite_run.result
    has_collection_error = any(failure.is_collection_error for failure in result.failures)
    if not (result.ending == "crash" or has_collection_error or len(result.failures) > MAX_RETRIED_TESTS):
        return result

    # The tracer is rarely the cause, so a few of the failures are tried first. A `conftest.py` cannot run by itself.
    sample = _what_failed(result)[:_SAMPLE_SIZE]
    if not sample:
        return result
    if not any(test.endswith("conftest.py") for test in sample):
        sample_result = run_again(suite_run, TestFilter.of(sample), None, say)
        if sample_result.ending != "finished" or set(sample) <= set(_what_failed(sample_result)):
            return result

    whole_suite = suite_run.invocation.test_filter
    recovered = _what_failed(result)
    for _ in range(_RUNS_WITHOUT_TRACER):
        untraced = run_again(suite_run, whole_suite, None, say)
        failed_untraced = set(_what_failed(untraced))
        recovered = [test for test in recovered if test not in failed_untraced]
        if untraced.ending != "finished" or not recovered:
            return result
    failed_again = set(_what_failed(run_again(suite_run, whole_suite, tracer, say)))
    broken_by_tracer = [test for test in recovered if test in failed_again]
    if not broken_by_tracer or not failed_again.issuperset(result.unfinished_tests):
        return result
    excused = set(broken_by_tracer)
    other_failures = [failure for failure in result.failures if failure.test not in excused]
    return replace(with_earlier_failures(untraced, other_failures), broken_by_tracer=tuple(broken_by_tracer))


def _what_failed(result: PytestResult) -> list[TestId]:
    """Return the tests that failed or never ended, and the files that could not be collected."""
    return [*(failure.test for failure in result.failures), *result.unfinished_tests]

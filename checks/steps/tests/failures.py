"""Finds out more about the tests that failed, and sets aside the failures that the policy tolerates."""

from dataclasses import replace

from checks.context import RunContext
from checks.core.test_id import TestId
from checks.runner.pytest_result import PytestResult, TestFailure
from checks.runner.tracer import Tracer
from checks.runner.variants import SuiteRun, VariantRunner
from checks.steps.tests.base_failures import find_failures_on_base
from checks.steps.tests.policy import TestsKeys
from checks.steps.tests.quarantine import is_quarantined
from checks.steps.tests.retry import retry_failures
from checks.steps.tests.tracer_faults import excuse_tracer_faults


def examine_failures(
    suite_run: SuiteRun, context: RunContext, tracer: Tracer | None, variants: VariantRunner | None
) -> SuiteRun:
    """Return the run with each failure labelled, and with the tolerated ones moved from `failures` to `tolerated`.

    `tracer` is the coverage tracer of the original run, or None if it ran without coverage. Without `variants`, the
    tests are not tried on the base commit.
    """
    if tracer:
        suite_run = replace(suite_run, result=excuse_tracer_faults(suite_run, tracer, context.settings.say))
    result = retry_failures(suite_run, _tests_to_examine(suite_run.result, context), tracer, context.settings.say)
    suite_run = replace(suite_run, result=result)
    failing_on_base: set[TestId] = set()
    if variants:
        failing_on_base = find_failures_on_base(suite_run, _tests_to_examine(result, context), context, variants)

    tolerates_base_failures = TestsKeys.of(context.policy).tolerate_base_failures
    blocking = []
    tolerated = []
    for failure in result.failures:
        on_base = failure.test in failing_on_base
        quarantined = _is_quarantined_failure(failure, context)
        labelled = replace(failure, on_base=on_base, quarantined=quarantined)
        if quarantined or (on_base and tolerates_base_failures):
            tolerated.append(labelled)
        else:
            blocking.append(labelled)
    return replace(suite_run, result=replace(result, failures=tuple(blocking), tolerated=tuple(tolerated)))


def _tests_to_examine(result: PytestResult, context: RunContext) -> list[TestId]:
    """Return the failed tests that are worth running again, which excludes quarantined tests and collection errors."""
    tests = []
    for failure in result.failures:
        if not failure.is_collection_error and not _is_quarantined_failure(failure, context):
            tests.append(failure.test)
    return tests


def _is_quarantined_failure(failure: TestFailure, context: RunContext) -> bool:
    return not failure.is_collection_error and is_quarantined(failure.test, context.policy, context.project.root)

"""Finds out more about the tests that failed: whether they pass on retry, and whether they fail on the base too."""

import re
from collections.abc import Collection
from dataclasses import replace
from difflib import SequenceMatcher

from checks.context import RunContext
from checks.core.languages import is_compiled
from checks.core.messages import MessageCatalog
from checks.core.temporary import temporary_folder
from checks.python.project import matches_file_pattern
from checks.runner.invocation import TestFilter
from checks.runner.progress import repeat_progress
from checks.runner.pytest_result import PytestResult, TestFailure
from checks.runner.tracer import Tracer
from checks.runner.variants import SuiteRun, VariantRunner
from checks.selection.suites import DEPENDENCY_FILES
from checks.steps.tests.policy import TestsKeys
from checks.steps.tests.review import is_quarantined

MAX_RETRIED = 50  # more failures than this are not caused by flakiness


def examine_failures(
    suite_run: SuiteRun, context: RunContext, tracer: Tracer | None, variants: VariantRunner | None
) -> SuiteRun:
    """Labels each failure, and sets aside those that the policy tolerates. `tracer` is the one that the run had."""
    policy = context.policy
    run = _retried(suite_run, context, tracer)
    failing_on_base = _failing_on_base(replace(suite_run, result=run), context, variants) if variants else set()
    blocking, tolerated = [], []
    for failure in run.failures:
        failure = replace(
            failure, on_base=failure.test in failing_on_base, quarantined=_is_quarantined(failure, context)
        )
        if failure.quarantined or (failure.on_base and TestsKeys.of(policy).tolerate_base_failures):
            tolerated.append(failure)
        else:
            blocking.append(failure)
    return replace(suite_run, result=replace(run, failures=tuple(blocking), tolerated=tuple(tolerated)))


def _is_quarantined(failure: TestFailure, context: RunContext) -> bool:
    return not failure.is_collection_error and is_quarantined(failure.test, context.policy, context.project.root)


def _tests_to_examine(run: PytestResult, context: RunContext) -> list[str]:
    return [each.test for each in run.failures if not each.is_collection_error and not _is_quarantined(each, context)]


def _retried(suite_run: SuiteRun, context: RunContext, tracer: Tracer | None) -> PytestResult:
    """Labels the failures that pass on retry. They remain failures, since the first run may have left files behind.

    The exception is a test that coverage.py's tracer breaks. It passes twice without the tracer and then fails with
    the tracer again, so plain pytest passes it.
    """
    run, say = suite_run.result, context.settings.say
    failed = _tests_to_examine(run, context)
    if run.ending != "finished" or not 0 < len(failed) <= MAX_RETRIED:
        return run
    passing_alone = _run_again(suite_run, TestFilter.of(failed), None, say).passed_among(failed)
    if not passing_alone:
        return run
    # A test that passes only alone depends on the tests before it, and is an ordinary failure.
    untraced = _run_again(suite_run, suite_run.invocation.test_filter, None, say)
    passing = untraced.passed_among(passing_alone)

    broken_by_tracer: list[str] = []
    if tracer and passing and untraced.complete:
        traced = _run_again(suite_run, TestFilter.of(passing), tracer, say)
        broken_by_tracer = [failure.test for failure in traced.failures if failure.test in passing]
    failures = {
        failure.test: replace(failure, passed_on_retry=failure.test in passing)
        for failure in run.failures
        if failure.test not in broken_by_tracer
    }
    if not broken_by_tracer:
        return replace(run, failures=tuple(failures.values()))
    for failure in untraced.failures:
        failures.setdefault(failure.test, failure)
    outcomes = {test: outcome for test, outcome in untraced.outcomes.items() if test not in failures}
    return replace(
        untraced,
        failures=tuple(failures.values()),
        outcomes=outcomes,
        passed=list(outcomes.values()).count("passed"),
        broken_by_tracer=tuple(broken_by_tracer),
    )


def _run_again(suite_run: SuiteRun, pick: TestFilter, tracer: Tracer | None, say: MessageCatalog) -> PytestResult:
    invocation = replace(suite_run.invocation, test_filter=pick, enforce_cov_fail_under=False)
    with (
        temporary_folder() as folder,
        repeat_progress(invocation.name, "again", say) as show,
    ):
        return invocation.with_timeout(suite_run.rerun_timeout).run(folder, tracer, show)


def _failing_on_base(suite_run: SuiteRun, context: RunContext, variants: VariantRunner) -> set[str]:
    """Returns the failed tests that fail with the same error when the same selection runs on the base."""
    failed = _tests_to_examine(suite_run.result, context)
    if not failed or not _can_recreate_base(context) or not variants.may_run():
        return set()
    base = variants.scratch.base_contents(context.change.files)
    if not TestsKeys.of(context.policy).tolerate_base_failures:
        # Only a label is at stake, so the whole selection runs only if the failed tests alone suggest that it applies.
        alone = variants.run(suite_run, base, TestFilter.of(failed), suite_run.experiment_timeout)
        if not _same_failures(suite_run.result.failures, alone, context):
            return set()
    return _same_failures(
        suite_run.result.failures,
        variants.run(suite_run, base, suite_run.invocation.test_filter, suite_run.rerun_timeout),
        context,
    )


def _can_recreate_base(context: RunContext) -> bool:
    """The scratch copy keeps the head's packages, build products, submodules and links, which may be the cause."""
    for file in context.change.files:
        is_link_or_submodule = file.status != "added" and not file.old_blob
        if is_link_or_submodule or is_compiled(file.path) or matches_file_pattern(file.path, DEPENDENCY_FILES):
            return False
    return context.change.merge_base is not None


def _same_failures(on_head: Collection[TestFailure], base: PytestResult, context: RunContext) -> set[str]:
    if base.shadowed_imports:
        return set()
    on_base = {_signature(failure): failure for failure in base.failures if not failure.is_collection_error}
    pairs = [(failure, on_base[_signature(failure)]) for failure in on_head if _signature(failure) in on_base]
    return {failure.test for failure, old in pairs if _same_statement(failure, old, context)}


def _same_statement(on_head: TestFailure, on_base: TestFailure, context: RunContext) -> bool:
    """Whether two failures in one file were raised by the same line, which the change may have moved."""
    changed = next((file for file in context.change.files if file.path == on_head.path), None)
    if changed is None or on_head.line is None or on_base.line is None:
        return on_head.line == on_base.line
    old_lines, new_lines = context.old_source(changed).split("\n"), context.project.source(changed.path).split("\n")
    for old_start, new_start, size in SequenceMatcher(None, old_lines, new_lines).get_matching_blocks():
        if old_start < on_base.line <= old_start + size:
            return on_head.line - new_start == on_base.line - old_start
    return False


def _signature(failure: TestFailure) -> tuple[str, str | None, str]:
    """Returns the test, the file that raised, and the error without the addresses and folders that vary by run."""
    return failure.test, failure.path, re.sub(r"0x[0-9a-f]+|(?<![\w.])(?:[/\\][^\s/\\]+)+[/\\]", "", failure.message)

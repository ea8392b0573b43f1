"""Finds out more about the tests that failed: whether they pass on retry, and whether they fail on the base too."""

import re
from collections.abc import Collection
from dataclasses import replace
from difflib import SequenceMatcher

from checks.model.languages import is_compiled
from checks.model.project import is_named_like
from checks.model.suite_run import Failure, SuiteRun
from checks.model.words import Words
from checks.report.progress import repeat_progress
from checks.rules.suites import is_quarantined
from checks.sources.temporary import temporary_folder
from checks.steps.variants import Ran, VariantRunner
from checks.steps.work import Work
from checks.testing.runner import Pick
from checks.testing.selection import DEPENDENCY_FILES
from checks.testing.tracing import Tracer

MAX_RETRIED = 50  # more failures than this are not caused by flakiness


def examine_failures(ran: Ran, work: Work, tracer: Tracer | None, variants: VariantRunner | None) -> Ran:
    """Labels each failure, and sets aside those that the policy tolerates. `tracer` is the one that the run had."""
    policy = work.settings.policy
    run = _retried(ran, work, tracer)
    failing_on_base = _failing_on_base(replace(ran, run=run), work, variants) if variants else set()
    blocking, tolerated = [], []
    for failure in run.failures:
        failure = replace(failure, on_base=failure.test in failing_on_base, quarantined=_is_quarantined(failure, work))
        if failure.quarantined or (failure.on_base and policy.tolerate_base_failures):
            tolerated.append(failure)
        else:
            blocking.append(failure)
    return replace(ran, run=replace(run, failures=tuple(blocking), tolerated=tuple(tolerated)))


def _is_quarantined(failure: Failure, work: Work) -> bool:
    return not failure.collecting and is_quarantined(failure.test, work.settings.policy, work.project.root)


def _tests_to_examine(run: SuiteRun, work: Work) -> list[str]:
    return [each.test for each in run.failures if not each.collecting and not _is_quarantined(each, work)]


def _retried(ran: Ran, work: Work, tracer: Tracer | None) -> SuiteRun:
    """Labels the failures that pass on retry. They remain failures, since the first run may have left files behind.

    The exception is a test that coverage.py's tracer breaks. It passes twice without the tracer and then fails with
    the tracer again, so plain pytest passes it.
    """
    run, say = ran.run, work.settings.say
    failed = _tests_to_examine(run, work)
    if run.ending != "finished" or not 0 < len(failed) <= MAX_RETRIED:
        return run
    passing_alone = _run_again(ran, Pick.of(failed), None, say).passed_among(failed)
    if not passing_alone:
        return run
    # A test that passes only alone depends on the tests before it, and is an ordinary failure.
    untraced = _run_again(ran, ran.invocation.pick, None, say)
    passing = untraced.passed_among(passing_alone)

    broken_by_tracer: list[str] = []
    if tracer and passing and untraced.complete:
        traced = _run_again(ran, Pick.of(passing), tracer, say)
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


def _run_again(ran: Ran, pick: Pick, tracer: Tracer | None, say: Words) -> SuiteRun:
    invocation = replace(ran.invocation, pick=pick, enforce_cov_fail_under=False)
    with (
        temporary_folder() as folder,
        repeat_progress(invocation.name, "again", say) as show,
    ):
        return invocation.with_timeout(ran.rerun_timeout).run(folder, tracer, show)


def _failing_on_base(ran: Ran, work: Work, variants: VariantRunner) -> set[str]:
    """Returns the failed tests that fail with the same error when the same selection runs on the base."""
    failed = _tests_to_examine(ran.run, work)
    if not failed or not _can_recreate_base(work) or not variants.may_run():
        return set()
    base = variants.scratch.undone(work.change.files)
    if not work.settings.policy.tolerate_base_failures:
        # Only a label is at stake, so the whole selection runs only if the failed tests alone suggest that it applies.
        alone = variants.run(ran, base, Pick.of(failed), ran.patience)
        if not _same_failures(ran.run.failures, alone, work):
            return set()
    return _same_failures(ran.run.failures, variants.run(ran, base, ran.invocation.pick, ran.rerun_timeout), work)


def _can_recreate_base(work: Work) -> bool:
    """The scratch copy keeps the head's packages, build products, submodules and links, which may be the cause."""
    for file in work.change.files:
        is_link_or_submodule = file.status != "added" and not file.old_blob
        if is_link_or_submodule or is_compiled(file.path) or is_named_like(file.path, DEPENDENCY_FILES):
            return False
    return work.change.merge_base is not None


def _same_failures(on_head: Collection[Failure], base: SuiteRun, work: Work) -> set[str]:
    if base.strangers:
        return set()
    on_base = {_signature(failure): failure for failure in base.failures if not failure.collecting}
    pairs = [(failure, on_base[_signature(failure)]) for failure in on_head if _signature(failure) in on_base]
    return {failure.test for failure, old in pairs if _same_statement(failure, old, work)}


def _same_statement(on_head: Failure, on_base: Failure, work: Work) -> bool:
    """Whether two failures in one file were raised by the same line, which the change may have moved."""
    changed = next((file for file in work.change.files if file.path == on_head.path), None)
    if changed is None or on_head.line is None or on_base.line is None:
        return on_head.line == on_base.line
    old_lines, new_lines = work.old_source(changed).split("\n"), work.project.source(changed.path).split("\n")
    for old_start, new_start, size in SequenceMatcher(None, old_lines, new_lines).get_matching_blocks():
        if old_start < on_base.line <= old_start + size:
            return on_head.line - new_start == on_base.line - old_start
    return False


def _signature(failure: Failure) -> tuple[str, str | None, str]:
    """Returns the test, the file that raised, and the error without the addresses and folders that vary by run."""
    return failure.test, failure.path, re.sub(r"0x[0-9a-f]+|(?<![\w.])(?:[/\\][^\s/\\]+)+[/\\]", "", failure.message)

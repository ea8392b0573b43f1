"""Chooses the tests to run without the change's source, and sums up what happened.

The new and edited tests run first. For a bug fix that none of them notices, every other test that runs the changed code
is tried too, because the regression test may be an old test with a changed fixture or data file.
"""

from checks.core.messages import Message
from checks.core.report import Proof, Undoing
from checks.runner.variants import VariantRunner
from checks.steps.proof.comparison import BaseComparison
from checks.steps.proof.evidence import strongest_first
from checks.steps.proof.fix_title import is_fix
from checks.steps.proof.source_under_test import SourceUnderTest
from checks.steps.tests.results import TestResults

_MAX_LISTED_TEST_FILES = 5


def run_without_change(
    source: SourceUnderTest, variants: VariantRunner, tests: TestResults
) -> tuple[list[Proof], Undoing | None]:
    """Return the outcomes of the compared tests, and a summary if the change may be a fix that no test noticed."""
    context = source.context
    comparison = BaseComparison(source, variants, tests.traces.tracer if tests.traces else None)

    compared_by_run = []
    for suite_run in tests.runs:
        edited = source.changed_tests(suite_run)
        functions = list(dict.fromkeys([*edited, *source.tests_of_changed_fixtures(suite_run)]))
        # The copy keeps the head's build of compiled code, so a test that passes there has not passed on the base.
        always_report = set() if source.compiled_files else set(edited)
        comparison.compare(suite_run, functions, always_report)
        compared_by_run.append(set(functions))

    # A CI job does not know the pull request's title, so it treats every change as a fix.
    may_be_fix = context.options.for_post or is_fix(context.pull_request.title)
    if not may_be_fix or not source.behavioural_files:
        return strongest_first(comparison.proofs), None

    for suite_run, already_compared in zip(tests.runs, compared_by_run, strict=True):
        if comparison.change_was_noticed:
            break
        remaining = [test for test in source.covering_tests(suite_run) if test not in already_compared]
        comparison.compare(suite_run, remaining)

    undoing = None if comparison.change_was_noticed else _summarise_unnoticed(comparison, source, tests)
    return strongest_first(comparison.proofs), undoing


def _summarise_unnoticed(comparison: BaseComparison, source: SourceUnderTest, tests: TestResults) -> Undoing:
    # The report suggests one command, so it lists the files of one suite: that of the file with the most tests.
    test_files = [file for file, _ in comparison.passed_on_both.most_common()]
    suite = test_files[0].suite if test_files else None
    paths = [file.path for file in test_files if file.suite == suite]
    obstacle = comparison.obstacle or _why_passing_is_inconclusive(source, tests)
    return Undoing(
        tests=comparison.passed_on_both.total(),
        covered=any(source.changed_code_ran(suite_run) for suite_run in tests.runs),
        files=paths[:_MAX_LISTED_TEST_FILES],
        suite=suite,
        obstacle=source.context.settings.say.render(obstacle) if obstacle else None,
    )


def _why_passing_is_inconclusive(source: SourceUnderTest, tests: TestResults) -> Message | None:
    """Return a reason why a regression test may exist, although every test that ran on the base passed."""
    if source.context.options.pytest_args:
        return Message("obstacle.arguments")
    # A CI job always runs only one suite, and the bot combines the jobs' results.
    if tests.omits_needed_suites and not source.context.options.for_post:
        return Message("obstacle.suite", suite=tests.suites_left_out[0].name)
    for suite in tests.suites:
        if suite.status in ("error", "skipped"):
            return Message("obstacle.suite", suite=suite.name)
    for file in source.files:
        is_link_or_submodule = file.status != "added" and not file.old_blob
        if is_link_or_submodule:
            return Message("obstacle.link", path=file.path)
    if source.compiled_files:
        return Message("obstacle.compiled", path=source.compiled_files[0])
    return None

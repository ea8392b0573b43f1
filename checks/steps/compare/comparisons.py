"""Compares the head with the merge base and then with each surviving mutant, and makes one patch of all their tests."""

import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from functools import partial

from checks.context import RunContext
from checks.core.change import ChangedFile
from checks.core.report import InputSearch, SuggestedTests
from checks.git.patches import make_patch
from checks.runner.invocation import PytestInvocation
from checks.runner.progress import announce_step
from checks.runner.variants import FileContents
from checks.steps.compare.experiment import Comparer, Comparison
from checks.steps.compare.policy import CompareKeys
from checks.steps.compare.proposals import propose_examples
from checks.steps.compare.results import CompareResults
from checks.steps.compare.titles import keeps_behaviour
from checks.steps.compare.writing.insertion import files_with_tests
from checks.steps.compare.writing.new_tests import NewTest
from checks.steps.local_environment import LocalEnvironment
from checks.steps.tests.results import TestResults

_MIN_SECONDS_PER_MUTANT = 5


def run_comparisons(
    context: RunContext,
    local: LocalEnvironment,
    tests: TestResults,
    reverted_files: Sequence[ChangedFile],
    mutants: Sequence[FileContents],
) -> CompareResults:
    """Without `reverted_files`, only the mutants are compared."""
    say = context.settings.say
    seconds = CompareKeys.of(context.policy).compare.seconds
    started = time.monotonic()
    suite_name, suite = next(iter(context.policy.suites.items()))
    default_invocation = PytestInvocation(local.interpreter, suite_name, suite, suite.env)
    with ExitStack() as stack:
        base, head, verification = (stack.enter_context(closing(local.variants.isolated_runner())) for _ in range(3))
        if not (base.may_run() and head.may_run() and verification.may_run()):
            return CompareResults(InputSearch(obstacle=say("obstacle.no-isolation")), [], None)
        announce_step(say("compare.progress", seconds=f"{seconds:g}"))
        comparer = Comparer(context, tests.runs, default_invocation, base, head, verification)
        comparison = Comparison()
        search = None
        new_tests: list[NewTest] = []
        if reverted_files:
            is_refactoring = keeps_behaviour(context.pull_request.title)
            base_edits = dict(base.scratch.base_contents(reverted_files))
            for file in reverted_files:  # the tests import a renamed module under its new name
                if file.old_path:
                    base_edits[file.path] = base_edits.get(file.old_path)
            propose = partial(propose_examples, context)
            comparison = comparer.compare(base_edits, is_refactoring, started + seconds, propose)
            obstacle = say.render(comparison.obstacle) if comparison.obstacle else None
            elapsed = round(time.monotonic() - started, 1)
            search = InputSearch(inputs=comparison.inputs_compared, seconds=elapsed, obstacle=obstacle)
            if not is_refactoring:  # there the new behaviour is probably the mistake, so no test should record it
                new_tests += comparison.tests
        new_tests += _tests_for_mutants(comparer, mutants, new_tests, started + seconds)

    suggested = None
    if new_tests:
        patch = make_patch(context.repository, files_with_tests(context.project, new_tests, comparer.imports))
        suggested = SuggestedTests(patch=patch, tests=[test.test_id for test in new_tests])
    return CompareResults(search, comparison.differences, suggested)


def _tests_for_mutants(
    comparer: Comparer, mutants: Sequence[FileContents], earlier_tests: Sequence[NewTest], deadline: float
) -> list[NewTest]:
    """Each mutant gets an equal share of the time that is left, since an equivalent one would use all of it."""
    new_tests: list[NewTest] = []
    for index, edits in enumerate(mutants):
        seconds_left = deadline - time.monotonic()
        if seconds_left > 0 and not comparer.is_caught(edits, [*earlier_tests, *new_tests]):
            share = max(seconds_left / (len(mutants) - index), min(seconds_left, _MIN_SECONDS_PER_MUTANT))
            new_tests += comparer.compare(edits, only_ordinary=False, deadline=time.monotonic() + share).tests[:1]
    return new_tests

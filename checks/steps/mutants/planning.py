"""Lists the mutants of a change, each with the tests that could catch it."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from checks.context import RunContext
from checks.core.test_id import TestId
from checks.runner.variants import SuiteRun
from checks.steps.mutants.mutations import Mutation, mutations


@dataclass(frozen=True)
class CoveringTests:
    """The test functions of one suite that ran a line, fastest first."""

    suite_run: SuiteRun
    tests: Sequence[TestId]
    seconds: float
    """How long these tests took together."""
    suite_overhead_seconds: float
    """How long the suite took apart from its tests, mostly to start pytest and to collect."""
    runs_on_import: bool


@dataclass(frozen=True)
class Mutant:
    path: str
    mutation: Mutation
    suites: Sequence[CoveringTests]

    @property
    def test_seconds(self) -> float:
        return sum(suite.seconds for suite in self.suites)

    @property
    def num_tests(self) -> int:
        return sum(len(suite.tests) for suite in self.suites)


def plan_mutants(context: RunContext, suite_runs: Sequence[SuiteRun]) -> list[Mutant]:
    """Return a mutant for each added line of source that a test ran, starting with the quickest to test."""
    source_paths = set(context.source_files(context.changed_modules))
    mutants = []
    for file in context.change.files:
        if file.path not in source_paths:
            continue
        first_lines = context.project.statement_first_lines(file.path)
        for mutation in mutations(context.project.source(file.path), file.added_lines):
            # For a statement of several lines, coverage may have recorded only the first.
            lines = {mutation.line, first_lines.get(mutation.line, mutation.line)}
            suites = []
            for suite_run in suite_runs:
                covering = _covering_tests(suite_run, file.path, lines)
                if covering:
                    suites.append(covering)
            if suites:
                mutants.append(Mutant(file.path, mutation, suites))
    return sorted(mutants, key=lambda mutant: mutant.test_seconds)


def _covering_tests(suite_run: SuiteRun, path: str, lines: Collection[int]) -> CoveringTests | None:
    coverage = suite_run.per_test_coverage
    if coverage is None:
        return None
    runs_on_import = coverage.runs_on_import(path, lines)
    # Any test may depend on what an import did.
    candidates = coverage.tests_fastest_first if runs_on_import else coverage.tests_covering(path, lines)
    # A test that already fails, although the policy tolerates it, would seem to catch every mutant.
    failing = {TestId(failure.test).function for failure in suite_run.result.tolerated}
    tests = [TestId(test) for test in candidates if test not in failing]
    if not tests:
        return None
    return CoveringTests(
        suite_run,
        tests,
        seconds=sum(coverage.seconds[test] for test in tests),
        suite_overhead_seconds=suite_run.result.seconds - sum(coverage.seconds.values()),
        runs_on_import=runs_on_import,
    )

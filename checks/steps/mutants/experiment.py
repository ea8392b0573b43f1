"""Runs the tests that cover each changed line against a mutant of that line."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from checks.context import RunContext
from checks.core.observation import Observation
from checks.core.report import Mutants
from checks.core.test_id import TestId
from checks.python.encoding import source_encoding
from checks.runner.invocation import TestFilter
from checks.runner.variants import FileContents, SuiteRun, VariantRunner
from checks.steps.mutants.mutations import Mutation, mutations
from checks.steps.mutants.policy import MutantsKeys
from checks.steps.tests.results import TestResults

MOST_SURVIVORS = 5
Fate = Literal["caught", "survived", "untried"]


@dataclass(frozen=True)
class _Mutant:
    path: str
    mutation: Mutation
    tests: Sequence[
        tuple[SuiteRun, Sequence[str], float]
    ]  # in each suite, fastest first, with the seconds that they take


@dataclass(frozen=True)
class MutantResults:
    counts: Mutants | None
    """None if no changed line that a test ran could be mutated."""
    survivors: Sequence[Observation]


def run_mutants(context: RunContext, variants: VariantRunner, tested: TestResults) -> MutantResults | None:
    """Tests that fail as it is, or that were not traced, can tell nothing."""
    if not tested.traces or tested.stale_builds or any(suite.status != "passed" for suite in tested.suites):
        return None
    deadline = time.monotonic() + MutantsKeys.of(context.policy).mutants.seconds
    mutants = sorted(_mutants(context, tested.runs), key=lambda each: sum(seconds for *_, seconds in each.tests))
    if mutants and not variants.may_run():
        return None
    survivors = []
    fates: Counter[Fate] = Counter()
    for mutant in mutants:
        fate = _fate(mutant, context, variants, deadline) if fates["survived"] < MOST_SURVIVORS else "untried"
        fates[fate] += 1
        if fate == "survived":
            survivors.append(_survivor(mutant))
    counts = Mutants(caught=fates["caught"], survived=fates["survived"], untried=fates["untried"]) if fates else None
    return MutantResults(counts, survivors)


def _mutants(context: RunContext, suites: Sequence[SuiteRun]) -> Iterator[_Mutant]:
    ours = set(context.source_files(context.changed_modules))
    for file in (file for file in context.change.files if file.path in ours):
        source = context.project.source(file.path)
        starts = context.project.statement_first_lines(file.path)
        for mutation in mutations(source, file.added_lines):
            lines = {mutation.line, starts.get(mutation.line, mutation.line)}
            tests = []
            for suite_run in suites:
                if reach := suite_run.per_test_coverage:
                    covering = (
                        reach.tests_fastest_first
                        if reach.runs_on_import(file.path, lines)
                        else reach.tests_covering(file.path, lines)
                    )
                    failing = {TestId(failure.test).function for failure in suite_run.result.tolerated}
                    covering = [test for test in covering if test not in failing]
                    tests += [(suite_run, covering, sum(reach.seconds[test] for test in covering))] if covering else []
            if tests:
                yield _Mutant(file.path, mutation, tests)


def _fate(mutant: _Mutant, context: RunContext, variants: VariantRunner, deadline: float) -> Fate:
    content = (context.project.top / mutant.path).read_bytes()
    rows, line, encoding = content.split(b"\n"), mutant.mutation.line, source_encoding(content).removesuffix("-sig")
    before, after = (text.encode(encoding, "replace") for text in (mutant.mutation.before, mutant.mutation.after))
    if before not in rows[line - 1]:  # the line is not valid in the file's encoding
        return "untried"
    rows[line - 1] = rows[line - 1].replace(before, after)
    edits = {mutant.path: b"\n".join(rows)}
    fates = (
        _fate_in(suite_run, tests, seconds, edits, variants, deadline) for suite_run, tests, seconds in mutant.tests
    )
    return next((fate for fate in fates if fate != "survived"), "survived")


def _fate_in(
    suite_run: SuiteRun,
    tests: Sequence[str],
    seconds: float,
    edits: FileContents,
    variants: VariantRunner,
    deadline: float,
) -> Fate:
    idle = suite_run.result.seconds - sum(
        suite_run.per_test_coverage.seconds.values() if suite_run.per_test_coverage else ()
    )
    patience = 3 * (seconds + max(idle, 1)) + 2
    if (left := deadline - time.monotonic()) <= 0 or not all(
        variants.passes_unmodified.get(test, True) for test in tests
    ):
        return "untried"
    run = variants.run(suite_run, edits, TestFilter.of(tests, fail_fast=True), min(left, patience))
    if run.shadowed_imports or (run.ending == "timeout" and left < patience):
        return "untried"
    if run.complete and not run.failures:
        return "survived" if run.passed else "untried"
    # A test that fails in the copy as it is has caught nothing.
    blamed = (
        *(failure.test for failure in run.failures if not failure.is_collection_error),
        *run.unfinished_tests,
        tests[0],
    )
    if (catcher := TestId(blamed[0]).function) not in variants.passes_unmodified:
        variants.run(suite_run, {}, TestFilter.of([catcher], fail_fast=True), patience)
    return "caught" if variants.passes_unmodified.setdefault(catcher, False) else "untried"


def _survivor(mutant: _Mutant) -> Observation:
    before, after = mutant.mutation.before.strip(), mutant.mutation.after.strip()
    facts = {"before": before, "after": after, "count": sum(len(tests) for _, tests, _ in mutant.tests)}
    return Observation(
        "mutant-survived", facts, path=mutant.path, line=mutant.mutation.line, detail=f"- {before}\n+ {after}"
    )

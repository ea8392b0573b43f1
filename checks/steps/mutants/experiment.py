"""Runs the tests against each mutant, in a sandboxed copy of the working tree."""

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from checks.context import RunContext
from checks.core.observation import Observation
from checks.core.report import Mutants
from checks.python.encoding import source_encoding
from checks.runner.invocation import TestFilter
from checks.runner.variants import FileContents, VariantRunner
from checks.steps.mutants.mutations import Mutation
from checks.steps.mutants.planning import CoveringTests, Mutant, plan_mutants
from checks.steps.mutants.policy import MutantsKeys
from checks.steps.tests.results import TestResults

MAX_SURVIVORS = 5  # the step stops after this many, which are enough for an author to work on

# A mutant can cause an endless loop. Its tests count as hung after this multiple of their normal time, plus a margin.
_TIMEOUT_FACTOR = 3
_TIMEOUT_MARGIN_SECONDS = 2
_MIN_OVERHEAD_SECONDS = 1

MutantStatus = Literal["caught", "survived", "untried"]
"""A mutant is `untried` if time ran out, or if its tests gave no reliable result."""


@dataclass(frozen=True)
class MutantResults:
    counts: Mutants | None
    """None if no changed line that a test ran could be mutated."""
    survivors: Sequence[Observation]
    surviving_edits: Sequence[FileContents] = ()
    """The edit of each survivor, if the mutants ran on this machine."""


def run_mutants(context: RunContext, variants: VariantRunner, tests: TestResults) -> MutantResults | None:
    """Test the mutants until the policy's time is up. Return None if mutation testing is not possible.

    It needs coverage data, to know which tests run each line, and suites that pass on an up-to-date build.
    """
    if not tests.traces or tests.stale_builds or any(suite.status != "passed" for suite in tests.suites):
        return None
    if context.options.pytest_args:  # a test that they left out might catch a survivor
        return None
    deadline = time.monotonic() + MutantsKeys.of(context.policy).mutants.seconds
    mutants = plan_mutants(context, tests.runs)
    if not mutants:
        return MutantResults(counts=None, survivors=[])
    if not variants.may_run():
        return None

    survivors: list[Observation] = []
    surviving_edits = []
    statuses: Counter[MutantStatus] = Counter()
    for mutant in mutants:
        status: MutantStatus = "untried"
        mutated = _apply_mutation((context.project.top / mutant.path).read_bytes(), mutant.mutation)
        if len(survivors) < MAX_SURVIVORS and mutated is not None:
            status = _test_mutant(mutant, {mutant.path: mutated}, variants, deadline)
        statuses[status] += 1
        if status == "survived":
            survivors.append(_report_survivor(mutant))
            surviving_edits.append({mutant.path: mutated})
    counts = Mutants(caught=statuses["caught"], survived=statuses["survived"], untried=statuses["untried"])
    return MutantResults(counts, survivors, surviving_edits)


def _test_mutant(mutant: Mutant, edits: FileContents, variants: VariantRunner, deadline: float) -> MutantStatus:
    """Run each suite's tests in turn. A mutant survives only if it survives every suite."""
    for covering in mutant.suites:
        status = _test_in_suite(covering, edits, variants, deadline)
        if status != "survived":
            return status
    return "survived"


def _apply_mutation(content: bytes, mutation: Mutation) -> bytes | None:
    """Return a file's bytes with one line mutated, or None if that line is not valid in the file's encoding."""
    encoding = source_encoding(content).removesuffix("-sig")  # `utf-8-sig` would add a byte order mark to the line
    before = mutation.before.encode(encoding, "replace")
    after = mutation.after.encode(encoding, "replace")
    lines = content.split(b"\n")
    index = mutation.line - 1
    if before not in lines[index]:
        return None
    lines[index] = lines[index].replace(before, after)
    return b"\n".join(lines)


def _test_in_suite(
    covering: CoveringTests, edits: FileContents, variants: VariantRunner, deadline: float
) -> MutantStatus:
    seconds_left = deadline - time.monotonic()
    has_unreliable_test = any(variants.passes_unmodified.get(test) is False for test in covering.tests)
    if seconds_left <= 0 or has_unreliable_test:
        return "untried"

    normal_seconds = covering.seconds + max(covering.suite_overhead_seconds, _MIN_OVERHEAD_SECONDS)
    hang_timeout = _TIMEOUT_FACTOR * normal_seconds + _TIMEOUT_MARGIN_SECONDS
    test_filter = TestFilter.of(covering.tests, fail_fast=True)
    run = variants.run if covering.runs_on_import else variants.run_forked
    result = run(covering.suite_run, edits, test_filter, min(seconds_left, hang_timeout))

    stopped_by_deadline = result.ending == "timeout" and seconds_left < hang_timeout
    imported_unmutated_code = bool(result.shadowed_imports)
    if stopped_by_deadline or imported_unmutated_code:
        return "untried"
    if result.complete and not result.failures:
        return "survived" if result.passed else "untried"
    if result.was_forked:
        return "caught"

    # The test may have failed only because it ran in a copy, so it must also pass there without the mutation.
    failed_test = result.first_failed_function or covering.tests[0].function
    if failed_test not in variants.passes_unmodified:
        variants.run(covering.suite_run, {}, TestFilter.of([failed_test], fail_fast=True), hang_timeout)
    # A run without edits records its outcomes in `passes_unmodified`. If it recorded none, the test did not pass.
    return "caught" if variants.passes_unmodified.setdefault(failed_test, False) else "untried"


def _report_survivor(mutant: Mutant) -> Observation:
    before = mutant.mutation.before.strip()
    after = mutant.mutation.after.strip()
    return Observation(
        "mutant-survived",
        {"before": before, "after": after, "count": mutant.num_tests},
        path=mutant.path,
        line=mutant.mutation.line,
        detail=f"- {before}\n+ {after}",
    )

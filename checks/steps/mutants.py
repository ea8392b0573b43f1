"""The `mutants` step: makes one mistake on each changed line that ran, and sees whether a test notices."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from checks.model.finding import Observation
from checks.model.reach import function_of
from checks.model.report import Mutants
from checks.rules.mutations import Mutation, mutations
from checks.sources.python_text import first_lines
from checks.sources.text import source_encoding
from checks.steps.draft import Draft
from checks.steps.measure import source_files
from checks.steps.tests import Tested
from checks.steps.variants import Contents, Ran, VariantRunner
from checks.steps.work import Work
from checks.testing.runner import Pick

MOST_SURVIVORS = 5
Fate = Literal["caught", "survived", "untried"]


@dataclass(frozen=True)
class _Mutant:
    path: str
    mutation: Mutation
    tests: Sequence[tuple[Ran, Sequence[str], float]]  # in each suite, fastest first, with the seconds that they take


def mutate(draft: Draft, work: Work, variants: VariantRunner, tested: Tested) -> None:
    """Tests that fail as it is, or that were not traced, can tell nothing."""
    if not tested.traced or tested.stale_builds or any(suite.status != "passed" for suite in draft.suites):
        return
    deadline = time.monotonic() + work.settings.policy.mutants.seconds
    mutants = sorted(_mutants(work, tested.suites), key=lambda each: sum(seconds for *_, seconds in each.tests))
    if mutants and not variants.may_run():
        return
    draft.steps.append("mutants")
    fates: Counter[Fate] = Counter()
    for mutant in mutants:
        fate = _fate(mutant, work, variants, deadline) if fates["survived"] < MOST_SURVIVORS else "untried"
        fates[fate] += 1
        if fate == "survived":
            draft.observations.append(_survivor(mutant))
    draft.mutants = (
        Mutants(caught=fates["caught"], survived=fates["survived"], untried=fates["untried"]) if fates else None
    )


def _mutants(work: Work, suites: Sequence[Ran]) -> Iterator[_Mutant]:
    ours = set(source_files(work, work.changed_modules))
    for file in (file for file in work.change.files if file.path in ours):
        source = work.project.source(file.path)
        starts = first_lines(source)
        for mutation in mutations(source, file.added):
            lines = {mutation.line, starts.get(mutation.line, mutation.line)}
            tests = []
            for ran in suites:
                if reach := ran.reach:
                    covering = reach.fastest if reach.on_import(file.path, lines) else reach.running(file.path, lines)
                    failing = {function_of(failure.test) for failure in ran.run.tolerated}
                    covering = [test for test in covering if test not in failing]
                    tests += [(ran, covering, sum(reach.seconds[test] for test in covering))] if covering else []
            if tests:
                yield _Mutant(file.path, mutation, tests)


def _fate(mutant: _Mutant, work: Work, variants: VariantRunner, deadline: float) -> Fate:
    content = (work.project.top / mutant.path).read_bytes()
    rows, line, encoding = content.split(b"\n"), mutant.mutation.line, source_encoding(content).removesuffix("-sig")
    before, after = (text.encode(encoding, "replace") for text in (mutant.mutation.before, mutant.mutation.after))
    if before not in rows[line - 1]:  # the line is not valid in the file's encoding
        return "untried"
    rows[line - 1] = rows[line - 1].replace(before, after)
    edits = {mutant.path: b"\n".join(rows)}
    fates = (_fate_in(ran, tests, seconds, edits, variants, deadline) for ran, tests, seconds in mutant.tests)
    return next((fate for fate in fates if fate != "survived"), "survived")


def _fate_in(
    ran: Ran, tests: Sequence[str], seconds: float, edits: Contents, variants: VariantRunner, deadline: float
) -> Fate:
    idle = ran.run.seconds - sum(ran.reach.seconds.values() if ran.reach else ())
    patience = 3 * (seconds + max(idle, 1)) + 2
    if (left := deadline - time.monotonic()) <= 0 or not all(variants.sound.get(test, True) for test in tests):
        return "untried"
    run = variants.run(ran, edits, Pick.of(tests, hasty=True), min(left, patience))
    if run.strangers or (run.ending == "timeout" and left < patience):
        return "untried"
    if run.complete and not run.failures:
        return "survived" if run.passed else "untried"
    # A test that fails in the copy as it is has caught nothing.
    blamed = (*(failure.test for failure in run.failures if not failure.collecting), *run.running, tests[0])
    if (catcher := function_of(blamed[0])) not in variants.sound:
        variants.run(ran, {}, Pick.of([catcher], hasty=True), patience)
    return "caught" if variants.sound.setdefault(catcher, False) else "untried"


def _survivor(mutant: _Mutant) -> Observation:
    before, after = mutant.mutation.before.strip(), mutant.mutation.after.strip()
    facts = {"before": before, "after": after, "count": sum(len(tests) for _, tests, _ in mutant.tests)}
    return Observation(
        "mutant-survived", facts, path=mutant.path, line=mutant.mutation.line, detail=f"- {before}\n+ {after}"
    )

"""Decides which `proof-` finding, if any, follows from the outcomes of a bug fix's tests on the base."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from checks.core.observation import Observation
from checks.core.report import Proof, Undoing


@dataclass(frozen=True)
class FixDetails:
    """What a finding tells the author about a bug fix."""

    locations: Sequence[tuple[str, int | None]]
    """The path and the first changed line of each file at which a finding is shown."""
    suggested_test_file: str | None = None
    reproduce_command: str | None = None
    """A shell command that runs the tests without the fix."""
    no_test_reason: str | None = None
    """The author's explanation of why the fix has no test. With one, the finding cannot block."""


def review_proof(proofs: Sequence[Proof], undoing: Undoing | None, fix: FixDetails) -> Iterator[Observation]:
    """Yield nothing if a test demonstrates the bug, and otherwise the observations that say why none does."""
    noticing = [proof for proof in proofs if proof.evidence]
    if noticing:
        if all(proof.evidence == "absence" for proof in noticing):
            path, line = fix.locations[0]
            yield Observation("proof-weak", {"error": noticing[0].message}, path=path, line=line, may_block=False)
        return
    if undoing is None or _must_wait_for_failing_tests(proofs, undoing):
        return
    if undoing.obstacle:
        yield Observation("proof-unknown", {"cause": undoing.obstacle}, may_block=False)
        return

    case = "covered" if undoing.covered and undoing.tests else "uncovered"
    if fix.no_test_reason:
        case += "-excused"
    for path, line in fix.locations:
        yield Observation(
            "proof-unnoticed",
            {"count": undoing.tests, "file": fix.suggested_test_file, "reason": fix.no_test_reason},
            case,
            path,
            line,
            detail=fix.reproduce_command,
            may_block=not fix.no_test_reason,
            fix="proof-unnoticed.fix-near" if fix.suggested_test_file else None,
        )


def _must_wait_for_failing_tests(proofs: Sequence[Proof], undoing: Undoing) -> bool:
    """Return whether tests that fail on the head must be repaired before the fix can be judged.

    A test that fails on both sides may be the regression test, still unfinished. A test that the fix itself broke
    cannot be, so the fix is judged by the remaining tests, if there are any.
    """
    failing = [proof for proof in proofs if proof.head != "passed"]
    if not failing:
        return False
    all_broken_by_fix = all(proof.base == "passed" and proof.head == "failed" for proof in failing)
    return not (all_broken_by_fix and undoing.tests > 0)

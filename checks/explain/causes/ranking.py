"""Picks the line that best shows why the job failed."""

import re
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

from checks.explain.causes.evidence import COMPLAINT, HINT, LABELLED, is_frame
from checks.explain.causes.reading import Reading
from checks.explain.causes.stretches import Stretch

_NEAR_LINES = 40  # this far from the end, a line has lost half of what distance can take from it
_SUPPORT = 0.35  # for each of the next few lines that bears an unknown line out
_RECOVERED = 0.4
_RUN_GAP = 150
_SUCCESS = re.compile(
    r"\W*(?:Successfully (?:installed|built)|BUILD SUCCESS|All tests passed|All checks passed|100% tests passed"
    r"|\d+ passed(?!.*(?:failed|error)).* in [\d.]+s|Build files have been written|OK$|OK \(|Finished .* target\(s\))"
)


class Symptom(NamedTuple):
    """What follows from another failure, if there is one within `reach` lines before it."""

    pattern: re.Pattern[str]
    roots: frozenset[str]
    reach: int


_DEATHS = frozenset({"port", "out-of-memory", "gpu-memory", "gpu-unavailable", "disk-full", "cuda", "crash"})
_SYMPTOMS = (
    Symptom(
        re.compile(r"Could not (?:find a version|resolve|find artifact)|No matching|Unable to locate"),
        frozenset({"network"}),
        12,
    ),
    Symptom(
        re.compile(
            r"(?i)connection ?(?:refused|reset|error)|ECONNREFUSED|(?:not|failed to) (?:start|connect|ready|come up)"
            r"|broken ?pipe|nccl|\b(?:died|crashed)\b|exited unexpectedly|exit code 137"
        ),
        _DEATHS,
        5000,
    ),
)


class Choice(NamedTuple):
    score: float
    at: int
    stretch: Stretch


def choose(reading: Reading, stretches: Sequence[Stretch]) -> Choice | None:
    best = max(
        (choice for stretch in stretches for choice in _scored(reading, stretch)), key=lambda x: x.score, default=None
    )
    return best and best._replace(at=_first_of_run(reading, best.at, best.stretch))


def root_of(reading: Reading, at: int, stretch: Stretch) -> int | None:
    """The earlier line that this one is only a symptom of."""
    for symptom in _SYMPTOMS:
        if symptom.pattern.search(reading.texts[at]) and reading.kind(at) not in symptom.roots - {"out-of-memory"}:
            # A test's captured output is printed after its error.
            for other in chain(reversed(range(stretch.lines.start, at)), range(at + 1, stretch.lines.stop)):
                if reading.kind(other) in symptom.roots and abs(reading.distance(other, at)) <= symptom.reach:
                    return other
    return None


def _scored(reading: Reading, stretch: Stretch) -> Iterator[Choice]:
    """A cause tends to be near the end of its step, and to have no success after it."""
    recovered = False
    for at in reversed(stretch.lines):
        if weight := reading.weights[at]:
            distance = reading.distance(at, stretch.lines[-1])
            if at not in reading.known and weight >= COMPLAINT:
                after = range(at + 1, min(at + 4, stretch.lines.stop))
                weight += _SUPPORT * sum(
                    reading.weights[each] >= HINT or is_frame(reading.texts[each]) for each in after
                )
            lasting = _lasting(weight, reading.kind(at))
            score = weight * stretch.trust * (lasting + (1 - lasting) * _NEAR_LINES / (_NEAR_LINES + distance))
            if recovered and reading.kind(at) != "test-failure":
                score *= _RECOVERED
            if reading.lines[at].role.endswith("failed") and weight < 10:
                score *= 0.8
            yield Choice(score, at, stretch)
        recovered = recovered or bool(_SUCCESS.match(reading.texts[at]))


def _lasting(weight: float, kind: str | None) -> float:
    """The share of its weight that a line keeps far from the end. Weak evidence is everywhere, and keeps little."""
    if kind == "test-failure":
        return 0.85  # a run goes on after a failed test
    return 0.7 if weight >= 8 else min(0.55, (weight / 8.5) ** 2)


def _first_of_run(reading: Reading, at: int, stretch: Stretch) -> int:
    known = reading.known.get(at)
    if known and not known.cause.first:
        return at
    for other in range(at - 1, stretch.lines.start - 1, -1):
        if reading.distance(other, at) > (_RUN_GAP if known else 3) or _SUCCESS.match(reading.texts[other]):
            break
        if known:
            found = reading.known.get(other)
            if found and found.cause.first and reading.weights[other] >= known.cause.weight:
                at = other if found.cause.kind == known.cause.kind or known.cause.weight == 10 else at
        elif reading.weights[other] >= max(COMPLAINT, min(LABELLED, reading.weights[at])):
            at = other
    return at

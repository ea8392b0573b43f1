"""Decides how often each side of a measurement has to run."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from checks.core.report import Measurement
from checks.steps.measure.comparison import compare_rounds
from checks.steps.measure.numbers import Numbers
from checks.steps.measure.policy import MeasurementPolicy

# With fewer rounds the interval is so wide that even a tenfold slowdown would pass as no clear change.
_MIN_NOISY_ROUNDS = 4
_MAX_ROUNDS = 40

RunSide = Callable[[], Numbers]


@dataclass(frozen=True)
class Rounds:
    rows: list[Measurement]
    count: int
    exact_base: Numbers | None
    """The base's numbers if they are known to repeat exactly, in which case they may be cached."""


def run_rounds(
    name: str, policy: MeasurementPolicy, run_base: RunSide, run_head: RunSide, cached_base: Numbers | None
) -> Rounds:
    """The head runs first, since it may fill caches that the sandboxed base can only read."""
    deadline = time.monotonic() + policy.seconds
    first_head = run_head()
    first_base = cached_base or run_base()
    if first_head == first_base:
        return Rounds(compare_rounds(name, policy, [first_base], [first_head]), 1, first_base)

    # One run cannot tell a change from noise.
    second_head = run_head()
    is_head_exact = second_head == first_head
    second_base = cached_base if cached_base and is_head_exact else run_base()
    if is_head_exact and second_base == first_base:
        return Rounds(compare_rounds(name, policy, [first_base], [first_head]), 2, first_base)

    # The first round counts as a warm-up. The order alternates, so that a drift of the machine favours neither side.
    base, head = [second_base], [second_head]
    while True:
        sides = [(base, run_base), (head, run_head)]
        for results, run in sides if len(base) % 2 else reversed(sides):
            results.append(run())
        rows = compare_rounds(name, policy, base, head)
        is_decided = all(row.status != "unclear" for row in rows)
        is_out_of_time = len(base) >= _MAX_ROUNDS or time.monotonic() > deadline
        if len(base) >= _MIN_NOISY_ROUNDS and (is_decided or is_out_of_time):
            return Rounds(rows, len(base), exact_base=None)

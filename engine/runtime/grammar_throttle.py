"""Keeps slow grammars from slowing down the other requests in the batch.

Token masks are computed between steps, so every sequence waits for them. A mask usually takes microseconds, but an
ambiguous grammar takes milliseconds, for each of a request's `n` completions. So the requests with slow grammars share
one time budget, which grows with the time that steps take. When the budget is spent, their sequences are paused: the
scheduler leaves them out of steps until it has grown again. No output changes.
"""

import time
from collections.abc import Mapping, Sequence

from engine.frontend.grammar_matcher import GrammarClock
from engine.frontend.output_processor import CompletionState
from engine.scheduling.sequence import TokenSequence

# All slow grammars together may add this share to the time of a step, on average.
_SHARE_OF_STEP = 0.25
# Unused budget is saved up to this limit, so that an ordinary grammar is not paused after one slow mask.
_MAX_BUDGET_SECONDS = 0.02
# A request is slow if its masks for one step take this long, and also several times as long as another request's. Where
# all requests are equally slow, pausing some of them would help nobody.
_SLOW_SECONDS = 0.001
_SLOW_RATIO = 4


class GrammarThrottle:
    """The completions of one request share one GrammarClock, so in this class a clock stands for a request."""

    def __init__(self) -> None:
        self._budget_seconds = 0.0
        self._slow_clocks: set[GrammarClock] = set()
        self._steps_paused: dict[TokenSequence, int] = {}  # how many steps in a row each paused sequence has missed
        self._last_step_began = time.perf_counter()

    def choose_paused(
        self, running: Sequence[TokenSequence], completions: Mapping[TokenSequence, CompletionState]
    ) -> None:
        """Sets `paused` on the running sequences that have a grammar. Call it before each step is scheduled."""
        clocks: dict[TokenSequence, GrammarClock] = {}
        for sequence in running:
            matcher = completions[sequence].initial_matcher
            if matcher:
                clocks[sequence] = matcher.clock
        if not clocks and not self._slow_clocks:
            return

        self._update_budget({*clocks.values(), *self._slow_clocks})
        self._slow_clocks = _find_slow_clocks(clocks, all_have_grammars=len(clocks) == len(running))
        self._pause_beyond_budget(clocks)

    def _update_budget(self, clocks: set[GrammarClock]) -> None:
        """Adds a share of the last step's time to the budget, and takes away what the slow grammars have used."""
        mask_seconds = {clock: clock.take_seconds() for clock in clocks}
        now = time.perf_counter()
        step_seconds_without_masks = max(now - self._last_step_began - sum(mask_seconds.values()), 0)
        self._last_step_began = now

        added = _SHARE_OF_STEP * step_seconds_without_masks
        used = sum(mask_seconds[clock] for clock in self._slow_clocks)
        self._budget_seconds = min(self._budget_seconds + added - used, _MAX_BUDGET_SECONDS)

    def _pause_beyond_budget(self, clocks: Mapping[TokenSequence, GrammarClock]) -> None:
        """Lets slow sequences run while the budget lasts, beginning with those that have been paused the longest."""
        remaining_seconds = self._budget_seconds
        paused_before = self._steps_paused
        self._steps_paused = {}
        for sequence in sorted(clocks, key=lambda sequence: -paused_before.get(sequence, 0)):
            clock = clocks[sequence]
            is_slow = clock in self._slow_clocks and sequence.is_decoding
            sequence.paused = is_slow and remaining_seconds <= 0
            if sequence.paused:
                self._steps_paused[sequence] = paused_before.get(sequence, 0) + 1
            elif is_slow:
                remaining_seconds -= clock.last_mask_seconds


def _find_slow_clocks(clocks: Mapping[TokenSequence, GrammarClock], *, all_have_grammars: bool) -> set[GrammarClock]:
    """Returns the clocks of the requests whose masks for one step take much longer than the fastest request's."""
    seconds_per_step = dict.fromkeys(clocks.values(), 0.0)
    for clock in clocks.values():
        seconds_per_step[clock] += clock.last_mask_seconds

    fastest_seconds = 0.0  # a request without a grammar needs no time for masks
    if all_have_grammars:
        fastest_seconds = min(seconds_per_step.values(), default=0.0)
    threshold = max(_SLOW_SECONDS, _SLOW_RATIO * fastest_seconds)
    return {clock for clock, seconds in seconds_per_step.items() if seconds > threshold}

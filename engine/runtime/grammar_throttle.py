"""Keeps slow grammars from slowing down the other requests in the batch.

Token masks are computed between steps, so every sequence waits for them. A mask usually takes microseconds, but an
ambiguous grammar takes milliseconds, for each of a request's `n` completions. So the requests with slow grammars share
one allowance, which grows with the time that steps take, and the sequences for which it cannot pay sit steps out. No
output changes.
"""

import time
from collections.abc import Mapping, Sequence

from engine.frontend.grammar_matcher import GrammarClock
from engine.frontend.output_processor import CompletionState
from engine.scheduling.sequence import TokenSequence

_SHARE_OF_STEP = 0.25  # that all slow grammars together may add to a step, on average
_MAX_SAVED_SECONDS = 0.02  # so that an ordinary grammar is not held back after one slow mask
# A request is slow if its masks for one step take this long, and also several times as long as another request's. Where
# all requests are equally slow, to pause some would help nobody.
_SLOW_SECONDS = 0.001
_SLOW_RATIO = 4


class GrammarThrottle:
    def __init__(self) -> None:
        self._balance = 0.0  # in seconds
        self._slow_clocks: set[GrammarClock] = set()
        self._steps_paused: dict[TokenSequence, int] = {}  # in a row, for each sequence that is paused
        self._last_step_began = time.perf_counter()

    def choose_paused(self, running: Sequence[TokenSequence], live: Mapping[TokenSequence, CompletionState]) -> None:
        """Sets `paused` on the running sequences that have a grammar. Call it before each step is scheduled."""
        clocks = {sequence: matcher.clock for sequence in running if (matcher := live[sequence].request.matcher)}
        if not clocks and not self._slow_clocks:
            return
        seconds_per_step = dict.fromkeys(clocks.values(), 0.0)
        for clock in clocks.values():
            seconds_per_step[clock] += clock.last_mask_seconds
        self._update_balance({*seconds_per_step, *self._slow_clocks})

        cheapest = min(seconds_per_step.values(), default=0) if len(clocks) == len(running) else 0
        slow_from = max(_SLOW_SECONDS, _SLOW_RATIO * cheapest)
        self._slow_clocks = {clock for clock, seconds in seconds_per_step.items() if seconds > slow_from}

        balance, waited, self._steps_paused = self._balance, self._steps_paused, {}
        for sequence in sorted(clocks, key=lambda sequence: -waited.get(sequence, 0)):
            is_slow = clocks[sequence] in self._slow_clocks and sequence.decodes
            sequence.paused = is_slow and balance <= 0
            if sequence.paused:
                self._steps_paused[sequence] = waited.get(sequence, 0) + 1
            elif is_slow:
                balance -= clocks[sequence].last_mask_seconds

    def _update_balance(self, clocks: set[GrammarClock]) -> None:
        spent = {clock: clock.take_seconds() for clock in clocks}
        now = time.perf_counter()
        earned = _SHARE_OF_STEP * max(now - self._last_step_began - sum(spent.values()), 0)
        self._last_step_began = now
        charged = sum(spent[clock] for clock in self._slow_clocks)
        self._balance = min(self._balance + earned - charged, _MAX_SAVED_SECONDS)

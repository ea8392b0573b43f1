"""Keeps one request's grammar from slowing down the other requests in the batch.

Token masks are computed between steps, so every sequence waits for them. A mask usually takes microseconds, but an
ambiguous grammar takes milliseconds, for each of a request's `n` completions. So each request earns grammar time in
proportion to the time that steps take, and completions for which it cannot pay sit steps out. No output changes.
"""

import time
from collections.abc import Mapping, Sequence

from engine.runtime.completion import Completion
from engine.scheduling.sequence import TokenSequence
from engine.text.guide import GrammarClock

_SHARE_OF_STEP = 0.25  # that one request's grammar may add to a step, on average
_MAX_SAVED_SECONDS = 0.02  # so that an ordinary grammar is not held back after one slow mask


class GrammarThrottle:
    def __init__(self) -> None:
        self._balances: dict[GrammarClock, float] = {}  # in seconds, for each request with a grammar
        self._last_step_began = time.perf_counter()

    def choose_paused(self, running: Sequence[TokenSequence], live: Mapping[TokenSequence, Completion]) -> None:
        """Sets `paused` on the running sequences that have a grammar. Call it before each step is scheduled."""
        by_request: dict[GrammarClock, list[TokenSequence]] = {}
        for sequence in running:
            if guide := live[sequence].request.guide:
                by_request.setdefault(guide.clock, []).append(sequence)
        if not by_request and not self._balances:
            return
        self._update_balances(list(by_request))
        for clock, sequences in by_request.items():
            delays_nobody = len(sequences) == len(running)
            if delays_nobody:
                self._balances[clock] = max(self._balances[clock], 0)
            balance = self._balances[clock]
            for sequence in sorted(sequences, key=lambda sequence: len(sequence.tokens)):  # those behind go first
                sequence.paused = sequence.decodes and balance <= 0 and not delays_nobody
                balance -= clock.last_mask_seconds

    def _update_balances(self, clocks: list[GrammarClock]) -> None:
        spent = {clock: clock.take_seconds() for clock in clocks}
        now = time.perf_counter()
        step_seconds = max(now - self._last_step_began - sum(spent.values()), 0)
        self._last_step_began = now
        earned = _SHARE_OF_STEP * step_seconds
        self._balances = {
            clock: min(self._balances.get(clock, 0) + earned - spent[clock], max(earned, _MAX_SAVED_SECONDS))
            for clock in clocks
        }

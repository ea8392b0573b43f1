"""Chooses how many tokens to draft, from how often drafts have been accepted and how long steps have taken.

The constants are estimates, not measurements. Each trades quick adaptation against sensitivity to noise. A simulation
in test_speculation.py checks that together they come within 7 % of the best fixed draft length.
"""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

_PRIOR_ACCEPTANCE_RATE = 0.5  # has the weight of one observed draft token
# Observations are multiplied by this at each step. The rate returns to the prior, so stopped drafting is tried again.
_OBSERVATION_DECAY = 0.97
_TIMING_LIFETIME_STEPS = 256  # an older timing counts as unknown
_ASSUMED_SLOWDOWN_PER_DRAFT = 1.05  # the factor on a step's time for one more draft token, until that is measured
_MIN_BASELINE_TIMINGS = 3  # steps without drafts to time first, since one slow step would make all drafts look free
# Noise only ever adds time. So a faster step replaces a timing, but a slower step raises it by at most these factors.
_MAX_RISE_OF_RECENT_TIMING = 1.02
_MAX_RISE_OF_EXPIRED_TIMING = 1.25


class DraftOutcome(NamedTuple):
    """What became of one sequence's draft tokens in one step."""

    num_accepted: int
    had_rejection: bool  # drafts after the first rejected one are never verified


@dataclass
class _StepTiming:
    seconds_per_sequence: float
    measured_at_step: int
    num_measurements: int


class DraftLengthController:
    """Chooses the draft length with the most expected tokens per second.

    A draft length with no recent timing is assumed to be cheap, so that it gets measured.
    """

    def __init__(self, max_drafts: int) -> None:
        self._max_drafts = max_drafts
        # For each sequence of the last step, the decayed counts of its accepted and of its verified draft tokens.
        self._acceptance_counts: dict[Hashable, tuple[float, float]] = {}
        self._timings: dict[tuple[int, int], _StepTiming] = {}  # by batch size bucket and draft length
        self._num_timed_steps = 0

    def choose_draft_length(self) -> int:
        """Returns the best draft length for the sequences that were last passed to `record_outcomes`."""
        acceptance_rates = [
            (accepted + _PRIOR_ACCEPTANCE_RATE) / (verified + 1)
            for accepted, verified in self._acceptance_counts.values()
        ]
        bucket = _batch_size_bucket(len(acceptance_rates))
        baseline = self._recent_timing(bucket, 0)
        if baseline is None or baseline.num_measurements < _MIN_BASELINE_TIMINGS:
            return 0

        best_length = 0
        best_speed = 0.0
        expected_tokens = 0.0
        seconds = baseline.seconds_per_sequence
        for length in range(self._max_drafts + 1):
            timing = self._recent_timing(bucket, length)
            seconds = timing.seconds_per_sequence if timing else seconds * _ASSUMED_SLOWDOWN_PER_DRAFT
            # A sequence gains one more token only if all `length` drafts are accepted.
            expected_tokens += sum(rate**length for rate in acceptance_rates)
            speed = expected_tokens / seconds
            if speed > best_speed:
                best_length, best_speed = length, speed
        return best_length

    def record_outcomes(self, outcomes: Mapping[Hashable, DraftOutcome]) -> None:
        """Takes the outcome of every sequence in a step. Sequences that are not in the step are forgotten."""
        previous_counts = self._acceptance_counts
        self._acceptance_counts = {}
        for sequence, (num_accepted, had_rejection) in outcomes.items():
            accepted, verified = previous_counts.get(sequence, (0, 0))
            accepted = accepted * _OBSERVATION_DECAY + num_accepted
            verified = verified * _OBSERVATION_DECAY + num_accepted + had_rejection
            self._acceptance_counts[sequence] = (accepted, verified)

    def record_step_time(self, num_sequences: int, num_draft_tokens: int, seconds: float) -> None:
        """Takes the time of a step in which all sequences were decoding, with `num_draft_tokens` drafts among them."""
        self._num_timed_steps += 1
        key = (_batch_size_bucket(num_sequences), round(num_draft_tokens / num_sequences))
        seconds_per_sequence = max(seconds, 1e-9) / num_sequences
        num_measurements = 1
        previous = self._timings.get(key)
        if previous:
            max_rise = _MAX_RISE_OF_RECENT_TIMING if self._is_recent(previous) else _MAX_RISE_OF_EXPIRED_TIMING
            seconds_per_sequence = min(seconds_per_sequence, previous.seconds_per_sequence * max_rise)
            num_measurements += previous.num_measurements
        self._timings[key] = _StepTiming(seconds_per_sequence, self._num_timed_steps, num_measurements)

    def _recent_timing(self, bucket: int, draft_length: int) -> _StepTiming | None:
        timing = self._timings.get((bucket, draft_length))
        return timing if timing and self._is_recent(timing) else None

    def _is_recent(self, timing: _StepTiming) -> bool:
        return self._num_timed_steps - timing.measured_at_step <= _TIMING_LIFETIME_STEPS


def _batch_size_bucket(num_sequences: int) -> int:
    """Rounds down to three significant bits, so that similar batch sizes share their timings."""
    dropped_bits = max(num_sequences.bit_length() - 3, 0)
    return num_sequences >> dropped_bits << dropped_bits

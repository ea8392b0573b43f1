"""Chooses how many tokens to draft, from how often drafts have been right and how long steps have taken."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass

_PRIOR = 0.5  # the chance that a draft is right, worth one observation
_MEMORY = 0.97  # of the observations, at each step. As they fade, drafting that had stopped is tried again.
_COST_LIFE = 256  # steps after which a cost that has not been seen again is unknown again
_LEAST_PRICE = 1.05  # what one more draft is hoped to multiply a step's time by, while that is unknown
_PLAIN_SAMPLES = 3  # steps without drafts to time first: one slow one would make all drafts look free


@dataclass
class _Cost:
    seconds: float
    seen: int
    samples: int


class DraftLengthController:
    """Takes the count with the most expected tokens a second. It hopes for the best of a cost that it does not know."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._records: dict[Hashable, tuple[float, float]] = {}  # each sequence's right drafts, and its judged ones
        self._costs: dict[tuple[int, int], _Cost] = {}
        self._steps = 0

    def choose(self) -> int:
        """For the sequences that were last judged."""
        chances = [(right + _PRIOR) / (judged + 1) for right, judged in self._records.values()]
        best, best_rate, tokens, seconds = 0, 0.0, 0.0, 0.0
        for count in range(self._most + 1):
            cost = self._costs.get((_load(len(chances)), count))
            if cost and self._steps - cost.seen <= _COST_LIFE and (count or cost.samples >= _PLAIN_SAMPLES):
                seconds = cost.seconds
            elif count:
                seconds *= _LEAST_PRICE
            else:
                return 0
            tokens += sum(chance**count for chance in chances)
            if tokens / seconds > best_rate:
                best, best_rate = count, tokens / seconds
        return best

    def judge(self, outcomes: Mapping[Hashable, tuple[int, bool]]) -> None:
        """For every sequence of a step: how many drafts were right, and whether a wrong one followed."""
        earlier, self._records = self._records, {}
        for sequence, (right, wrong) in outcomes.items():
            were_right, judged = earlier.get(sequence, (0, 0))
            self._records[sequence] = were_right * _MEMORY + right, judged * _MEMORY + right + wrong

    def time(self, sequences: int, drafts: int, seconds: float) -> None:
        """One step that only decoded, with `drafts` in all."""
        self._steps += 1
        key, seconds = (_load(sequences), round(drafts / sequences)), max(seconds, 1e-9) / sequences
        cost = self._costs.setdefault(key, _Cost(seconds, self._steps, 0))
        # Noise only ever adds time, so a rise is doubted.
        rise = 1.02 if self._steps - cost.seen <= _COST_LIFE else 1.25
        self._costs[key] = _Cost(min(seconds, cost.seconds * rise), self._steps, cost.samples + 1)


def _load(sequences: int) -> int:
    """Its three leading bits, so that batches of nearly one size share their costs."""
    spare = max(sequences.bit_length() - 3, 0)
    return sequences >> spare << spare

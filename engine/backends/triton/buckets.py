"""The batch sizes for which CUDA graphs are captured. A step is padded up to the next one."""

from bisect import bisect_left
from collections.abc import Iterator
from typing import Literal, NamedTuple

from engine.config import StepBudget

# A step replays two graphs. The first runs the ops before SelectLogitRows, and is "decode" if every sequence decodes or
# verifies drafts, or else "mixed". The second, "logits", runs the remaining ops on the rows that need logits.
GraphKind = Literal["decode", "mixed", "logits"]


class Bucket(NamedTuple):
    """One captured batch size."""

    kind: GraphKind
    rows: int


class Buckets:
    """All captured batch sizes, up to the limits of the step budget."""

    def __init__(self, budget: StepBudget) -> None:
        self._sizes: dict[GraphKind, list[int]] = {
            "decode": _capture_sizes(1, budget.max_decode_tokens),
            "mixed": _capture_sizes(16, budget.max_step_tokens),
            "logits": _capture_sizes(1, budget.max_logit_rows),
        }

    def __iter__(self) -> Iterator[Bucket]:
        for kind, sizes in self._sizes.items():
            for rows in sizes:
                yield Bucket(kind, rows)

    def largest(self) -> list[Bucket]:
        """Returns the largest bucket of each kind."""
        return [Bucket(kind, sizes[-1]) for kind, sizes in self._sizes.items()]

    def round_up(self, kind: GraphKind, rows: int) -> Bucket:
        """Returns the smallest bucket that holds this many rows."""
        sizes = self._sizes[kind]
        if rows > sizes[-1]:
            raise ValueError(f"a step has {rows} {kind} rows, but its budget allows {sizes[-1]}")
        return Bucket(kind, sizes[bisect_left(sizes, rows)])


def _capture_sizes(smallest: int, largest: int) -> list[int]:
    """Returns sizes that double up to 16, grow by 16 up to 128, and then by at most an eighth (but at least 32).

    The spacing is an estimate that trades padding against the number of graphs. A small batch is limited by reading the
    weights, so its padding should cost nothing.
    """
    sizes = []
    size = smallest
    while size < largest:
        sizes.append(size)
        if size < 16:
            size *= 2
        elif size < 128:
            size += 16
        else:
            size += max(1 << (size.bit_length() - 4), 32)
    return [*sizes, largest]

"""The sizes that a step is padded to. Each has a graph, and StepBudget gives the largest."""

from bisect import bisect_left
from collections.abc import Iterator
from typing import Literal, NamedTuple

from engine.config import StepBudget

# A subprogram is two graphs: one up to its SelectLogitRows, for a decode step or for a mixed one, and one from there.
Kind = Literal["decode", "mixed", "logits"]


class Bucket(NamedTuple):
    kind: Kind
    rows: int


class Buckets:
    def __init__(self, budget: StepBudget) -> None:
        self._sizes: dict[Kind, list[int]] = {
            "decode": _sizes(1, budget.max_decode_tokens),
            "mixed": _sizes(16, budget.max_step_tokens),
            "logits": _sizes(1, budget.max_logit_rows),
        }

    def __iter__(self) -> Iterator[Bucket]:
        return (Bucket(kind, rows) for kind, sizes in self._sizes.items() for rows in sizes)

    def largest(self) -> list[Bucket]:
        return [Bucket(kind, sizes[-1]) for kind, sizes in self._sizes.items()]

    def holding(self, kind: Kind, rows: int) -> Bucket:
        sizes = self._sizes[kind]
        if rows > sizes[-1]:
            raise ValueError(f"a step has {rows} {kind} rows, and its budget allows {sizes[-1]}")
        return Bucket(kind, sizes[bisect_left(sizes, rows)])


def _sizes(size: int, most: int) -> list[int]:
    """Padding is free while reading the weights takes the time. Past that it is held to an eighth."""
    sizes = []
    while size < most:
        sizes.append(size)
        size += size if size < 16 else 16 if size < 128 else max(1 << size.bit_length() - 4, 32)
    return [*sizes, most]

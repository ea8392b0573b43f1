"""Cuts a step's attention into items of about equal work, for a grid that is the same at every step of a bucket.

A tile is some tokens of one chunk. Chunks that decode or verify get thin tiles, and prompts wide ones. An item is a
tile and one of the equal parts of its context. Where a tile has several parts, a merge for each token joins them.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from engine.backends.triton.launch import blocks
from engine.config import StepBudget

ITEM = 8  # words: tokens (0 in a spare item), first row, first position, page table, part, parts, first slot
MERGE = 4  # words: parts (0 in a spare one), row, first slot
LEAST_PART = 256  # positions. A shorter part would cost more to merge than to attend to.

Integers = NDArray[np.int64]


class Chunks(NamedTuple):
    """An array of each fact."""

    tokens: Integers
    rows: Integers
    positions: Integers
    tables: Integers


@dataclass(frozen=True)
class Tiling:
    tokens: int  # in a tile
    parts: int  # items that fill the card. The tiles that are split have at most this many between them.

    @property
    def slots(self) -> int:
        """For partial results: one for each token of each part."""
        return self.parts * self.tokens

    @property
    def merges(self) -> int:
        return self.parts // 2 * self.tokens

    def cut(self, chunks: Chunks, first_slot: int) -> tuple[Integers, Integers]:
        """Gives the items, the longest first, and the merges."""
        chunk, index = spread(-(-chunks.tokens // self.tokens))
        skipped = index * self.tokens
        tokens, rows = np.minimum(chunks.tokens[chunk] - skipped, self.tokens), chunks.rows[chunk] + skipped
        positions = chunks.positions[chunk] + skipped
        lengths = positions + tokens
        parts = np.maximum(np.minimum(lengths * self.parts // max(lengths.sum(), 1), lengths // LEAST_PART), 1)
        merged = tokens * (parts > 1)
        slots = first_slot + np.cumsum(merged * parts) - merged * parts
        items = np.stack([tokens, rows, positions, chunks.tables[chunk], parts, parts, slots, slots], axis=1)
        order = np.argsort(-lengths // parts, kind="stable")
        tile, part = spread(parts[order])
        items = items[order[tile]]
        items[:, 4] = part
        tile, token = spread(merged)
        return items, np.stack([parts[tile], rows[tile] + token, slots[tile] + token * parts[tile], token], axis=1)


@dataclass(frozen=True)
class Tilings:
    thin: Tiling
    wide: Tiling
    budget: StepBudget

    def thin_items(self, rows: int) -> int:
        """The most that a step of that many rows can have."""
        tiles = self.budget.max_num_seqs * blocks(self.budget.tokens_per_seq, self.thin.tokens)
        return min(rows, tiles) + self.thin.parts - 1

    def wide_items(self, rows: int) -> int:
        chunks = min(self.budget.max_num_seqs, rows // (self.budget.tokens_per_seq + 1))
        return min(rows, rows // self.wide.tokens + chunks) + self.wide.parts - 1

    def merges(self, rows: int, mixed: bool) -> int:
        return min(rows, self.thin.merges + self.wide.merges * mixed)


def spread(counts: Integers) -> tuple[Integers, Integers]:
    """For counts [2, 1], gives the owners [0, 0, 1] and each one's index within its owner, [0, 1, 0]."""
    owners = np.repeat(np.arange(len(counts)), counts)
    return owners, np.arange(len(owners)) - (np.cumsum(counts) - counts)[owners]

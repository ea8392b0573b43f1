"""Divides a step's attention into work items of similar size (split-KV, as in Flash-Decoding).

A tile is a few consecutive query tokens of one chunk. Chunks that decode or verify drafts get small tiles, and prefill
chunks get large ones. When there are too few tiles to fill the GPU, the context of the longer ones is cut into equal
splits. A work item is one tile and one split. Each token of a tile with several splits also gets a merge item, which
combines its partial results.

A CUDA graph fixes the launch grid, so the grid is sized for the most items that a step of its bucket can have. The
unused items are all zeros.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from engine.backends.triton.launch import cdiv
from engine.config import StepBudget

# Items are int32 words, and each ends with one word of padding. kernels/attention.py reads them.
WORK_ITEM_WORDS = 8  # tokens, first row, first position, page table start, split, splits, first partial
MERGE_ITEM_WORDS = 4  # splits, row, first partial
# An estimate of the length below which a split costs more to merge than it gains in parallelism.
MIN_SPLIT_POSITIONS = 256

Integers = NDArray[np.int64]


class ChunkArrays(NamedTuple):
    """Some of a step's chunks, with one element for each chunk in every array."""

    num_tokens: Integers
    first_row: Integers  # in the step's batch
    first_position: Integers  # in the sequence
    page_table_start: Integers  # in the step's concatenated page tables

    def select(self, mask: NDArray[np.bool_]) -> "ChunkArrays":
        return ChunkArrays(*(values[mask] for values in self))


@dataclass(frozen=True)
class Tiling:
    """How one kind of chunk, decode or prefill, is divided into work items."""

    tile_tokens: int
    target_items: int  # this many items fill the GPU. All tiles that are split have at most this many splits in total.

    @property
    def max_partials(self) -> int:
        """The most partial results of a step: one for each token of each split."""
        return self.target_items * self.tile_tokens

    @property
    def max_merge_items(self) -> int:
        """A tile that is split has at least two splits."""
        return self.target_items // 2 * self.tile_tokens

    def schedule(self, chunks: ChunkArrays, first_partial: int) -> tuple[Integers, Integers]:
        """Returns the work items, longest first, and the merge items."""
        # These arrays have an element for each tile.
        chunk, tile_in_chunk = expand_counts(-(-chunks.num_tokens // self.tile_tokens))
        offset = tile_in_chunk * self.tile_tokens
        num_tokens = np.minimum(chunks.num_tokens[chunk] - offset, self.tile_tokens)
        rows = chunks.first_row[chunk] + offset
        positions = chunks.first_position[chunk] + offset
        context_lengths = positions + num_tokens

        proportional_splits = context_lengths * self.target_items // max(context_lengths.sum(), 1)
        num_splits = np.maximum(np.minimum(proportional_splits, context_lengths // MIN_SPLIT_POSITIONS), 1)
        num_merged_tokens = num_tokens * (num_splits > 1)
        num_partials = num_merged_tokens * num_splits
        partials = first_partial + np.cumsum(num_partials) - num_partials

        longest_first = np.argsort(-context_lengths // num_splits, kind="stable")
        rank, split = expand_counts(num_splits[longest_first])
        zeros = np.zeros_like(rows)
        columns = [num_tokens, rows, positions, chunks.page_table_start[chunk], zeros, num_splits, partials, zeros]
        work_items = np.stack(columns, axis=1)[longest_first[rank]]
        work_items[:, 4] = split

        tile, token = expand_counts(num_merged_tokens)
        columns = [num_splits[tile], rows[tile] + token, partials[tile] + token * num_splits[tile], zeros[tile]]
        return work_items, np.stack(columns, axis=1)


@dataclass(frozen=True)
class Tilings:
    """A model's two tilings, and the grid sizes that they need for a step of `rows` tokens."""

    decode: Tiling
    prefill: Tiling
    budget: StepBudget

    def max_decode_items(self, rows: int) -> int:
        max_tiles = self.budget.max_num_seqs * cdiv(self.budget.tokens_per_seq, self.decode.tile_tokens)
        return min(rows, max_tiles) + self.decode.target_items - 1

    def max_prefill_items(self, rows: int) -> int:
        max_chunks = min(self.budget.max_num_seqs, rows // (self.budget.tokens_per_seq + 1))
        max_tiles = rows // self.prefill.tile_tokens + max_chunks
        return min(rows, max_tiles) + self.prefill.target_items - 1

    def max_merge_items(self, rows: int, has_prefill: bool) -> int:
        prefill_items = self.prefill.max_merge_items if has_prefill else 0
        return min(rows, self.decode.max_merge_items + prefill_items)


def expand_counts(counts: Integers) -> tuple[Integers, Integers]:
    """Returns each element's group and its index in that group. For counts [2, 1], that is [0, 0, 1] and [0, 1, 0]."""
    groups = np.repeat(np.arange(len(counts)), counts)
    group_starts = np.cumsum(counts) - counts
    return groups, np.arange(len(groups)) - group_starts[groups]

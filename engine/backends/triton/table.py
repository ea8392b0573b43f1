"""All that differs between two steps of a bucket, in one buffer that one copy fills."""

from array import array
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from engine.backends.triton.buckets import Bucket, Buckets
from engine.backends.triton.launch import blocks
from engine.backends.triton.memory import ALIGNMENT, Arena, Buffer
from engine.backends.triton.tiles import ITEM, MERGE, Chunks, Tilings, spread
from engine.config import CacheLayout
from engine.program.step import NO_PAGE, Chunk

_WORDS = ALIGNMENT // 4


class StepTable:
    """A padding row has token 0 at position 0, no page, and no item."""

    def __init__(self, arena: Arena, tilings: Tilings, layout: CacheLayout, max_length: int) -> None:
        self.tilings, self._block_size, budget = tilings, layout.block_size, tilings.budget
        self.cache_groups = layout.groups
        self.buckets, rows = Buckets(budget), budget.max_step_tokens
        counts = {"live tokens": 1, "live logits": 1, "selected": budget.max_logit_rows}
        counts |= dict.fromkeys(("tokens", "positions", "recalled"), rows)
        counts |= {f"pages {group}": rows for group in range(len(self.cache_groups))}
        counts |= {"thin": ITEM * tilings.thin_items(rows), "wide": ITEM * tilings.wide_items(rows)}
        counts |= {"merges": MERGE * tilings.merges(rows, True)}
        # The chunks' page tables lie end to end, as [entry][cache group]. Only their used part is uploaded.
        counts |= {"tables": budget.max_num_seqs * layout.pages_for(max_length) * len(self.cache_groups)}
        self._places, end = {}, 0
        for name, count in counts.items():
            self._places[name] = slice(end, end + count)
            end += blocks(count, _WORDS) * _WORDS
        self.buffer = arena.reserve("table", end, "int32")

    def __getitem__(self, name: str) -> Buffer:
        return self.buffer[self._places[name]]

    def fill(self, chunks: Sequence[Chunk], recalled: Sequence[int] = ()) -> tuple[NDArray[np.int32], list[Bucket]]:
        """What to upload, and the buckets whose graphs then run the step."""
        facts = np.array([chunk[2:] for chunk in chunks], np.int64).reshape(-1, 3)
        starts, counts, wanted = facts[:, 0], facts[:, 1] - facts[:, 0], facts[:, 2]
        held = -(-facts[:, 1] // self._block_size)
        tables = np.empty((held.sum(), len(self.cache_groups)), np.int32)
        for column, group in enumerate(self.cache_groups):
            used = [chunk.pages[group][:count] for chunk, count in zip(chunks, held.tolist(), strict=True)]
            tables[:, column] = _joined(used)
        every = Chunks(counts, np.cumsum(counts) - counts, starts, np.cumsum(held) - held)
        is_wide = counts > self.tilings.budget.tokens_per_seq
        owners, index = spread(counts)
        positions = starts[owners] + index
        selected = np.flatnonzero(index >= (counts - wanted)[owners])
        buckets = [self.buckets.holding("mixed" if is_wide.any() else "decode", len(owners))]
        buckets += [self.buckets.holding("logits", len(selected))] if len(selected) else []

        thin, merges = self.tilings.thin.cut(Chunks(*(fact[~is_wide] for fact in every)), 0)
        fields: dict[str, ArrayLike] = {"live tokens": len(owners), "live logits": len(selected)}
        fields |= {"selected": selected, "thin": thin, "recalled": recalled, "tables": tables}
        if is_wide.any():
            wide, more = self.tilings.wide.cut(Chunks(*(fact[is_wide] for fact in every)), self.tilings.thin.slots)
            fields["wide"], merges = wide, np.concatenate([merges, more])
        fields |= {"tokens": _joined([chunk.tokens[chunk.start : chunk.stop] for chunk in chunks]), "merges": merges}
        fields["positions"] = positions
        words = np.zeros(self._places["tables"].start + tables.size, np.int32)
        row_pages = tables[every.tables[owners] + positions // self._block_size]
        for column in range(len(self.cache_groups)):
            words[self._places[f"pages {column}"]] = NO_PAGE
            fields[f"pages {column}"] = row_pages[:, column]
        for name, values in fields.items():
            flat = np.ravel(values)
            words[self._places[name]][: len(flat)] = flat
        return words, buckets


def _joined(arrays: list["array[int]"]) -> NDArray[np.int32]:
    return np.frombuffer(b"".join(arrays), np.int32)

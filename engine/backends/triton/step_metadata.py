"""The inputs that change from step to step, such as tokens and page tables, in one buffer that one copy fills."""

from array import array
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from engine.backends.triton.buckets import Bucket, Buckets
from engine.backends.triton.launch import cdiv
from engine.backends.triton.memory import ALIGNMENT, Arena, Buffer
from engine.backends.triton.split_kv import MERGE_ITEM_WORDS, WORK_ITEM_WORDS, ChunkArrays, Tilings, expand_counts
from engine.config import CacheLayout
from engine.program.step import NO_PAGE, Chunk

_ALIGNMENT_WORDS = ALIGNMENT // 4


class StepMetadata:
    """An int32 buffer with named fields at fixed offsets, which the captured graphs read.

    A padding row has token 0 at position 0, no page, and no attention work item.
    """

    def __init__(self, arena: Arena, tilings: Tilings, layout: CacheLayout, max_length: int) -> None:
        budget = tilings.budget
        self.tilings = tilings
        self.buckets = Buckets(budget)
        self.cache_groups = layout.groups
        self._block_size = layout.block_size

        max_rows = budget.max_step_tokens
        field_words = {
            "num_tokens": 1,  # without padding
            "num_logit_rows": 1,
            "logit_rows": budget.max_logit_rows,
            "tokens": max_rows,
            "positions": max_rows,
            "hidden_state_rows": max_rows,
        }
        for group in range(len(self.cache_groups)):
            field_words[f"pages_{group}"] = max_rows  # the page that each token's KV is written to
        field_words["decode_items"] = WORK_ITEM_WORDS * tilings.max_decode_items(max_rows)
        field_words["prefill_items"] = WORK_ITEM_WORDS * tilings.max_prefill_items(max_rows)
        field_words["merge_items"] = MERGE_ITEM_WORDS * tilings.max_merge_items(max_rows, has_prefill=True)
        # The chunks' page tables are concatenated, as [entry, cache group]. They come last, so that the upload can stop
        # at the end of their used part.
        field_words["page_tables"] = budget.max_num_seqs * layout.pages_for(max_length) * len(self.cache_groups)

        self._fields: dict[str, slice] = {}
        offset = 0
        for name, num_words in field_words.items():
            self._fields[name] = slice(offset, offset + num_words)
            offset += cdiv(num_words, _ALIGNMENT_WORDS) * _ALIGNMENT_WORDS
        self.buffer = arena.reserve("step_metadata", offset, "int32")

    def __getitem__(self, name: str) -> Buffer:
        return self.buffer[self._fields[name]]

    def build(
        self, chunks: Sequence[Chunk], hidden_state_rows: Sequence[int] = ()
    ) -> tuple[NDArray[np.int32], list[Bucket]]:
        """Returns the words to upload for a step, and the buckets whose graphs then run it."""
        spans = np.array([(chunk.start, chunk.stop, chunk.logit_rows) for chunk in chunks], np.int64).reshape(-1, 3)
        starts, stops, num_logit_rows = spans.T
        num_tokens = stops - starts
        num_pages = -(-stops // self._block_size)
        arrays = ChunkArrays(num_tokens, np.cumsum(num_tokens) - num_tokens, starts, np.cumsum(num_pages) - num_pages)
        page_tables = self._concatenate_page_tables(chunks, num_pages.tolist())

        chunk_of_row, index_in_chunk = expand_counts(num_tokens)
        positions = starts[chunk_of_row] + index_in_chunk
        logit_rows = np.flatnonzero(index_in_chunk >= (num_tokens - num_logit_rows)[chunk_of_row])
        is_prefill = num_tokens > self.tilings.budget.tokens_per_seq
        buckets = [self.buckets.round_up("mixed" if is_prefill.any() else "decode", len(positions))]
        if len(logit_rows):
            buckets.append(self.buckets.round_up("logits", len(logit_rows)))

        fields: dict[str, ArrayLike] = {
            "num_tokens": len(positions),
            "num_logit_rows": len(logit_rows),
            "logit_rows": logit_rows,
            "tokens": _concatenate([chunk.tokens[chunk.start : chunk.stop] for chunk in chunks]),
            "positions": positions,
            "hidden_state_rows": hidden_state_rows,
            "page_tables": page_tables,
            **self._attention_items(arrays, is_prefill),
        }
        words = np.zeros(self._fields["page_tables"].start + page_tables.size, np.int32)
        pages_of_row = page_tables[arrays.page_table_start[chunk_of_row] + positions // self._block_size]
        for group in range(len(self.cache_groups)):
            words[self._fields[f"pages_{group}"]] = NO_PAGE  # for the padding rows
            fields[f"pages_{group}"] = pages_of_row[:, group]
        for name, values in fields.items():
            flat = np.ravel(values)
            words[self._fields[name]][: len(flat)] = flat
        return words, buckets

    def _concatenate_page_tables(self, chunks: Sequence[Chunk], num_pages: list[int]) -> NDArray[np.int32]:
        page_tables = np.empty((sum(num_pages), len(self.cache_groups)), np.int32)
        for column, group in enumerate(self.cache_groups):
            used = [chunk.pages[group][:count] for chunk, count in zip(chunks, num_pages, strict=True)]
            page_tables[:, column] = _concatenate(used)
        return page_tables

    def _attention_items(self, chunks: ChunkArrays, is_prefill: NDArray[np.bool_]) -> dict[str, ArrayLike]:
        decode, prefill = self.tilings.decode, self.tilings.prefill
        decode_items, decode_merges = decode.schedule(chunks.select(~is_prefill), first_partial=0)
        if not is_prefill.any():
            return {"decode_items": decode_items, "merge_items": decode_merges}
        prefill_items, prefill_merges = prefill.schedule(chunks.select(is_prefill), first_partial=decode.max_partials)
        merge_items = np.concatenate([decode_merges, prefill_merges])
        return {"decode_items": decode_items, "prefill_items": prefill_items, "merge_items": merge_items}


def _concatenate(arrays: list["array[int]"]) -> NDArray[np.int32]:
    return np.frombuffer(b"".join(arrays), np.int32)

"""Sends the ranks only what has changed in a batch since the earlier ones.

A batch refers to each sequence's whole token history, page tables and sampling settings, but a step changes only a few
bytes of them. So `BatchEncoder` remembers what it has sent for each sequence, and each rank's `BatchDecoder` keeps a
copy that it patches.

The encoder finds changes by comparing contents. It therefore needs to know nothing about preemption, rejected drafts
or aborts. A sequence's id only chooses what to compare with, so a reused id costs bytes and cannot give a wrong result.
"""

from array import array
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from engine.config import CacheGroup
from engine.program.ops import MAIN_PROGRAM
from engine.program.step import Batch, Chunk, InputRows, LogitBias, SampleRequest

_ITEM_BYTES = 4  # every array in a batch holds int32 or float32


class ArrayPatch(NamedTuple):
    """Turns one array into another. It keeps the first items, replaces some of those, and appends the rest."""

    num_kept: int
    replaced_indices: bytes  # int32
    replacements: bytes
    appended: bytes


class ChunkDelta(NamedTuple):
    """A Chunk with only the tokens that it computes, and a patch for each page table that has changed."""

    sequence_id: int
    tokens: bytes
    page_patches: dict[CacheGroup, ArrayPatch | None]
    start: int
    stop: int
    logit_rows: int
    adapter: int
    second_segment: int


class SampleRequestDelta(NamedTuple):
    """A SampleRequest whose larger fields are sent only if they differ from those of the sequence's last request."""

    sequence_id: int
    changed_values: dict[str, Any]  # may have "params" and "allowed"
    tokens: ArrayPatch | None
    bias_tokens: ArrayPatch | None
    bias_values: ArrayPatch | None
    row: int
    prompt_length: int
    uniform: float
    draft_token: int


class SampleDelta(NamedTuple):
    """Sample requests. Those that go to different ranks, or to different programs, are remembered separately."""

    channel: str
    requests: Sequence[SampleRequestDelta]


class BatchDelta(NamedTuple):
    program: str
    chunks: Sequence[ChunkDelta]
    sampling: SampleDelta
    hidden_state_rows: Sequence[int]
    input_embeddings: InputRows | None

    def without_sampling(self) -> "BatchDelta":
        return self._replace(sampling=self.sampling._replace(requests=()))


# What was last sent for one sequence, by the name of the field.
_SequenceState = dict[Hashable, Any]


class _SequenceStates(defaultdict[int, _SequenceState]):
    """The states of the sequences, by id. The encoder and the decoders drop them by the same rule."""

    def __init__(self) -> None:
        super().__init__(dict)

    def start_batch(self, program: str, sequence_ids: Iterable[int]) -> None:
        """Drops the sequences that a main batch lacks. The MTP layer's batches hold only some of those that run."""
        if program == MAIN_PROGRAM:
            for sequence_id in self.keys() - sequence_ids:
                del self[sequence_id]


class BatchEncoder:
    """Encodes batches for decoders that receive all of them in order. A new encoder may take over at any time."""

    def __init__(self) -> None:
        self._states = _SequenceStates()
        self._last_program = MAIN_PROGRAM
        self._sequence_id_of_row: list[int] = []  # for each row of the last batch's logits

    def encode_batch(self, program: str, batch: Batch, *, all_ranks_sample: bool) -> BatchDelta:
        """Without `all_ranks_sample`, only the first rank needs the result's sample requests."""
        chunks = [self._encode_chunk(chunk) for chunk in batch.chunks]
        self._states.start_batch(program, (chunk.sequence_id for chunk in chunks))
        self._last_program = program
        self._sequence_id_of_row = [chunk.sequence_id for chunk in chunks for _ in range(chunk.logit_rows)]
        sampling = self.encode_sampling(batch.sample_requests, all_ranks_sample=all_ranks_sample)
        return BatchDelta(program, chunks, sampling, batch.hidden_state_rows, batch.input_embeddings)

    def encode_sampling(self, requests: Sequence[SampleRequest], *, all_ranks_sample: bool) -> SampleDelta:
        """Encodes requests for rows of the last batch's logits."""
        channel = f"{self._last_program} on {'all ranks' if all_ranks_sample else 'rank 0'}"
        return SampleDelta(channel, [self._encode_request(channel, request) for request in requests])

    def _encode_chunk(self, chunk: Chunk) -> ChunkDelta:
        # A sequence keeps one dict of page tables while it runs, whereas its tokens are copied to add drafts.
        sequence_id = id(chunk.pages)
        state = self._states[sequence_id]
        return ChunkDelta(
            sequence_id,
            chunk.tokens[chunk.start : chunk.stop].tobytes(),
            {group: _record_array(state, group, table.tobytes()) for group, table in chunk.pages.items()},
            chunk.start,
            chunk.stop,
            chunk.logit_rows,
            chunk.adapter,
            chunk.second_segment,
        )

    def _encode_request(self, channel: str, request: SampleRequest) -> SampleRequestDelta:
        sequence_id = self._sequence_id_of_row[request.row]
        state = self._states[sequence_id].setdefault(channel, {})
        changed_values: dict[str, Any] = {}
        # A request's SamplingParams is the engine's own copy, which nothing modifies.
        if state.get("params") is not request.params:
            changed_values["params"] = request.params
        if "allowed" not in state or state["allowed"] != request.allowed:
            changed_values["allowed"] = request.allowed
        state.update(changed_values)
        return SampleRequestDelta(
            sequence_id,
            changed_values,
            _record_array(state, "tokens", request.tokens.tobytes() if request.has_penalties else b""),
            _record_array(state, "bias_tokens", request.bias.tokens.tobytes()),
            _record_array(state, "bias_values", request.bias.values.tobytes()),
            request.row,
            request.prompt_length,
            request.uniform,
            request.draft_token,
        )


class BatchDecoder:
    """Rebuilds the batches in a rank's process. They lack only the tokens that no backend reads."""

    def __init__(self) -> None:
        self._states = _SequenceStates()

    def decode_batch(self, delta: BatchDelta) -> Batch:
        self._states.start_batch(delta.program, (chunk.sequence_id for chunk in delta.chunks))
        chunks = [self._decode_chunk(chunk) for chunk in delta.chunks]
        return Batch(chunks, self.decode_sampling(delta.sampling), delta.hidden_state_rows, delta.input_embeddings)

    def decode_sampling(self, delta: SampleDelta) -> list[SampleRequest]:
        return [self._decode_request(delta.channel, request) for request in delta.requests]

    def _decode_chunk(self, delta: ChunkDelta) -> Chunk:
        state = self._states[delta.sequence_id]
        tokens = array("i", [0]) * delta.start  # a backend indexes tokens by position, and reads none of these
        tokens.frombytes(delta.tokens)
        pages = {group: _patch_array(state, group, patch, "i") for group, patch in delta.page_patches.items()}
        return Chunk(tokens, pages, delta.start, delta.stop, delta.logit_rows, delta.adapter, delta.second_segment)

    def _decode_request(self, channel: str, delta: SampleRequestDelta) -> SampleRequest:
        state = self._states[delta.sequence_id].setdefault(channel, {})
        state.update(delta.changed_values)
        bias = LogitBias(
            _patch_array(state, "bias_tokens", delta.bias_tokens, "i"),
            _patch_array(state, "bias_values", delta.bias_values, "f"),
        )
        return SampleRequest(
            row=delta.row,
            params=state["params"],
            tokens=_patch_array(state, "tokens", delta.tokens, "i"),
            prompt_length=delta.prompt_length,
            bias=bias,
            uniform=delta.uniform,
            allowed=state["allowed"],
            draft_token=delta.draft_token,
        )


def _record_array(state: _SequenceState, name: Hashable, new: bytes) -> ArrayPatch | None:
    """Remembers an array's contents, and returns the patch from its earlier contents, or None if they are the same."""
    old = state.get(name)
    state[name] = new
    if old is None:
        return ArrayPatch(0, b"", b"", new)
    if new.startswith(old):
        return ArrayPatch(len(old) // _ITEM_BYTES, b"", b"", new[len(old) :]) if len(new) > len(old) else None

    num_kept = min(len(old), len(new)) // _ITEM_BYTES
    old_items, new_items = np.frombuffer(old, np.int32, num_kept), np.frombuffer(new, np.int32, num_kept)
    indices = np.flatnonzero(old_items != new_items).astype(np.int32)
    if 2 * len(indices) > num_kept:  # the indices and the items together would be larger than the array
        return ArrayPatch(0, b"", b"", new)
    return ArrayPatch(num_kept, indices.tobytes(), new_items[indices].tobytes(), new[num_kept * _ITEM_BYTES :])


def _patch_array(state: _SequenceState, name: Hashable, patch: ArrayPatch | None, typecode: str) -> "array[Any]":
    """Returns an array's new contents. It patches a copy, because an earlier request may still use the old array."""
    if patch is not None:
        items = state[name][: patch.num_kept] if patch.num_kept else array(typecode)
        if patch.replaced_indices:
            indices = np.frombuffer(patch.replaced_indices, np.int32)
            np.frombuffer(items, np.int32)[indices] = np.frombuffer(patch.replacements, np.int32)
        items.frombytes(patch.appended)
        state[name] = items
    patched: array[Any] = state[name]
    return patched

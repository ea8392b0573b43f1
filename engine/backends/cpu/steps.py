"""Packs a batch into the structs of kernels/abi.h, and runs it with one native call.

After a step, Python runs with cold CPU caches. The `struct` module then packs a batch in less than half the time that
ctypes' structures take.
"""

import ctypes
from array import array
from collections.abc import Sequence

import numpy as np

from engine.backends.cpu.abi import STEP_STATUS, make_packer, structs
from engine.backends.cpu.context import NativeContext
from engine.backends.cpu.lora import PackedAdapter
from engine.backends.cpu.lowering import INT_MAX
from engine.config import CacheGroup
from engine.program.step import NO_ADAPTER, Batch, SampleRequest

_pack_step = make_packer(structs.Step)
_pack_chunk = make_packer(structs.Chunk)
_pack_sample_request = make_packer(structs.SampleRequest)
_STEP_BYTES = ctypes.sizeof(structs.Step)
_CHUNK_BYTES = ctypes.sizeof(structs.Chunk)
_REQUEST_BYTES = ctypes.sizeof(structs.SampleRequest)
_TOKEN_OFFSET = structs.SampleRequest.token.offset
_WORD_BYTES = array("i").itemsize
_MIN_TOP_P = 1e-30  # still above 0 as a float32


class StepRunner:
    """Keeps one block of memory, which holds the Step, then each cache group's Chunks, then the SampleRequests."""

    def __init__(self, context: NativeContext, cache_groups: Sequence[CacheGroup]) -> None:
        self._context = context
        self._cache_groups = cache_groups
        self.adapters: dict[int, PackedAdapter] = {}
        self._reallocate(_STEP_BYTES)

    def run(self, ops: range, batch: Batch) -> list[int]:
        """Runs the ops at these positions of the program, and returns the token of each sample request."""
        chunks, sample_requests, hidden_state_rows, input_embeddings = batch
        requests_offset = _STEP_BYTES + len(self._cache_groups) * len(chunks) * _CHUNK_BYTES
        end_offset = requests_offset + len(sample_requests) * _REQUEST_BYTES
        if end_offset > len(self._words) * _WORD_BYTES:
            self._reallocate(2 * end_offset)
        words = self._words

        saved_rows = array("i", hidden_state_rows)  # these must stay alive until the native call returns
        input_rows = array("i", input_embeddings.rows if input_embeddings else ())
        input_values = np.ascontiguousarray(input_embeddings.values, np.float32) if input_embeddings else None
        _pack_step(
            words,
            0,
            chunks=self._address + _STEP_BYTES,
            sample_requests=self._address + requests_offset,
            hidden_state_rows=saved_rows.buffer_info()[0],
            input_rows=input_rows.buffer_info()[0],
            input_values=0 if input_values is None else input_values.ctypes.data,
            input_row_count=len(input_rows),
            chunk_count=len(chunks),
            sample_request_count=len(sample_requests),
            first_op=ops.start,
            end_op=ops.stop,
        )
        offset = _STEP_BYTES
        for group in self._cache_groups:
            for tokens, pages, start, stop, logit_rows, adapter, second_segment in chunks:
                _pack_chunk(
                    words,
                    offset,
                    tokens=tokens.buffer_info()[0],
                    pages=pages[group].buffer_info()[0],
                    start=start,
                    stop=stop,
                    logit_rows=logit_rows,
                    second_segment=second_segment,
                    adapter=self.adapters[adapter].address if adapter != NO_ADAPTER else 0,
                )
                offset += _CHUNK_BYTES
        for request in sample_requests:
            _pack_request(words, offset, request)
            offset += _REQUEST_BYTES

        status = self._context.library.engine_step(self._context.handle, self._step)
        if status == STEP_STATUS["no_memory"]:
            raise MemoryError("no memory for a step's scratch space; lower max_num_batched_tokens")
        if status == STEP_STATUS["connection_lost"]:
            raise ConnectionError("the connection to another rank broke")
        # The kernels wrote each result into its request's `token` field.
        first_token = (requests_offset + _TOKEN_OFFSET) // _WORD_BYTES
        return words[first_token : end_offset // _WORD_BYTES : _REQUEST_BYTES // _WORD_BYTES].tolist()

    def _reallocate(self, size: int) -> None:
        self._words = array("i", bytes(size))
        self._address = self._words.buffer_info()[0]
        self._step = ctypes.cast(self._address, ctypes.POINTER(structs.Step))


def _pack_request(words: "array[int]", offset: int, request: SampleRequest) -> None:
    params, bias, allowed = request.params, request.bias, request.allowed
    _pack_sample_request(
        words,
        offset,
        tokens=request.tokens.buffer_info()[0],
        bias_tokens=bias.tokens.buffer_info()[0],
        bias_values=bias.values.buffer_info()[0],
        allowed=0 if allowed is None else ctypes.cast(ctypes.c_char_p(allowed), ctypes.c_void_p).value,
        uniform=request.uniform,
        row=request.row,
        prompt_length=request.prompt_length,
        length=len(request.tokens),
        bias_count=len(bias.tokens),
        allowed_bytes=len(allowed or b""),
        top_k=min(params.top_k, INT_MAX),
        temperature=request.temperature,
        top_p=max(params.top_p, _MIN_TOP_P),
        min_p=params.min_p,
        presence_penalty=params.presence_penalty,
        frequency_penalty=params.frequency_penalty,
        repetition_penalty=params.repetition_penalty,
        token=0,
    )

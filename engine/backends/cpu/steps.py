"""Writes a step as the kernels take it, and runs it.

Python's caches are cold after each step, and there `struct` takes under half the time of ctypes' own structures.
"""

import ctypes
from array import array
from collections.abc import Sequence

from engine.backends.cpu.abi import OUTCOME, packer, structs
from engine.backends.cpu.lowering import INT_MAX
from engine.backends.cpu.machine import Machine
from engine.config import CacheGroup
from engine.program.step import Chunk, SampleRequest

_STEP, _CHUNK, _SAMPLE_REQUEST = map(packer, (structs.Step, structs.Chunk, structs.SampleRequest))
_WORD = array("i").itemsize


class Steps:
    """One block of memory holds the Step, its chunks and its draws, whose fields are packed in abi.h's order."""

    def __init__(self, machine: Machine, cache_groups: Sequence[CacheGroup]) -> None:
        self._machine = machine
        self._cache_groups = cache_groups
        self._grow(_STEP.size)

    def run(
        self, part: range, chunks: Sequence[Chunk], sample_requests: Sequence[SampleRequest], recalled: int = 0
    ) -> list[int]:
        requests_at = _STEP.size + len(self._cache_groups) * len(chunks) * _CHUNK.size
        end = requests_at + len(sample_requests) * _SAMPLE_REQUEST.size
        if end > len(self._words) * _WORD:
            self._grow(2 * end)
        words, base, at = self._words, self._address, _STEP.size
        _STEP.pack_into(
            words, 0, base + at, base + requests_at, recalled, len(chunks), len(sample_requests), part.start, part.stop
        )
        for group in self._cache_groups:
            for tokens, pages, start, stop, logit_rows in chunks:
                table = pages[group].buffer_info()[0]
                _CHUNK.pack_into(words, at, tokens.buffer_info()[0], table, start, stop, logit_rows)
                at += _CHUNK.size
        for request in sample_requests:
            _SAMPLE_REQUEST.pack_into(words, at, *_fields(request))
            at += _SAMPLE_REQUEST.size
        outcome = self._machine.library.engine_step(self._machine.handle, self._step)
        if outcome == OUTCOME["no_memory"]:
            raise MemoryError("no memory for a step's scratch space; lower max_num_batched_tokens")
        if outcome == OUTCOME["peer_lost"]:
            raise ConnectionError("the connection to another rank broke")
        return words[
            (requests_at + structs.SampleRequest.token.offset) // _WORD : end // _WORD : _SAMPLE_REQUEST.size // _WORD
        ].tolist()

    def _grow(self, size: int) -> None:
        self._words = array("i", bytes(size))
        self._address = self._words.buffer_info()[0]
        self._step = ctypes.cast(self._address, ctypes.POINTER(structs.Step))


def _fields(request: SampleRequest) -> tuple[float, ...]:
    params, bias, allowed = request.params, request.bias, request.allowed
    return (
        request.tokens.buffer_info()[0],
        bias.tokens.buffer_info()[0],
        bias.values.buffer_info()[0],
        0 if allowed is None else ctypes.cast(ctypes.c_char_p(allowed), ctypes.c_void_p).value or 0,
        request.uniform,
        request.row,
        request.prompt_length,
        len(request.tokens),
        len(bias.tokens),
        len(allowed or b""),
        min(params.top_k, INT_MAX),
        request.temperature,
        max(params.top_p, 1e-30),  # stays above 0 as a float32
        params.min_p,
        params.presence_penalty,
        params.frequency_penalty,
        params.repetition_penalty,
        0,
    )

"""Writes a step as the kernels take it, and runs it.

Python's caches are cold after each step, and there `struct` takes under half the time of ctypes' own structures.
"""

import ctypes
from array import array
from collections.abc import Sequence

from engine.backends.cpu.abi import OUTCOME, packer, structs
from engine.backends.cpu.lowering import INT_MAX
from engine.backends.cpu.machine import Machine
from engine.program.step import Chunk, Draw

_STEP, _CHUNK, _DRAW = map(packer, (structs.Step, structs.Chunk, structs.Draw))
_WORD = array("i").itemsize


class Steps:
    """One block of memory holds the Step, its chunks and its draws, whose fields are packed in abi.h's order."""

    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._grow(_STEP.size)

    def run(self, part: range, chunks: Sequence[Chunk], draws: Sequence[Draw], recalled: int = 0) -> list[int]:
        draws_at = _STEP.size + len(chunks) * _CHUNK.size
        end = draws_at + len(draws) * _DRAW.size
        if end > len(self._words) * _WORD:
            self._grow(2 * end)
        words, base, at = self._words, self._address, _STEP.size
        _STEP.pack_into(words, 0, base + at, base + draws_at, recalled, len(chunks), len(draws), part.start, part.stop)
        for tokens, pages, start, stop, logit_rows in chunks:
            _CHUNK.pack_into(words, at, tokens.buffer_info()[0], pages.buffer_info()[0], start, stop, logit_rows)
            at += _CHUNK.size
        for draw in draws:
            _DRAW.pack_into(words, at, *_fields(draw))
            at += _DRAW.size
        outcome = self._machine.library.engine_step(self._machine.handle, self._step)
        if outcome == OUTCOME["no_memory"]:
            raise MemoryError("no memory for a step's scratch space; lower max_num_batched_tokens")
        if outcome == OUTCOME["peer_lost"]:
            raise ConnectionError("the connection to another rank broke")
        return words[(draws_at + structs.Draw.token.offset) // _WORD : end // _WORD : _DRAW.size // _WORD].tolist()

    def _grow(self, size: int) -> None:
        self._words = array("i", bytes(size))
        self._address = self._words.buffer_info()[0]
        self._step = ctypes.cast(self._address, ctypes.POINTER(structs.Step))


def _fields(draw: Draw) -> tuple[float, ...]:
    params, bias, allowed = draw.params, draw.bias, draw.allowed
    return (
        draw.tokens.buffer_info()[0],
        bias.tokens.buffer_info()[0],
        bias.values.buffer_info()[0],
        0 if allowed is None else ctypes.cast(ctypes.c_char_p(allowed), ctypes.c_void_p).value or 0,
        draw.uniform,
        draw.row,
        draw.prompt_length,
        len(draw.tokens),
        len(bias.tokens),
        len(allowed or b""),
        min(params.top_k, INT_MAX),
        draw.temperature,
        max(params.top_p, 1e-30),  # stays above 0 as a float32
        params.min_p,
        params.presence_penalty,
        params.frequency_penalty,
        params.repetition_penalty,
        0,
    )

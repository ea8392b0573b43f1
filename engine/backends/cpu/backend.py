"""Hands a Program to the native machine, op by op, and then runs each step in one call."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from socket import socket
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine.backends.cpu import peers
from engine.backends.cpu.abi import OUTCOME, structs
from engine.backends.cpu.lowering import INT_MAX, Lowering
from engine.backends.cpu.machine import Machine
from engine.backends.cpu.packing import PackedWeights, lay_out
from engine.backends.cpu.pages import Pages
from engine.program.backend import Meeting, Rows, Setup
from engine.program.buffers import plan_buffers
from engine.program.ops import Attention, Matrix, Sample
from engine.program.step import GREEDY_BELOW, Chunk, Draw
from engine.program.weights import StoredDtype, Weights


class CpuBackend:
    device = "cpu"

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._machine = Machine(setup.threads)
        self._plan = plan_buffers(setup.program, setup.budget)
        self._parts = setup.program.parts
        self._peers = ExitStack()
        self._caches: list[Pages] = []
        self._logits = np.empty((0, 0), np.float32)
        self.name = f"cpu ({self._machine.instruction_set}, {setup.threads} thread{'s' * (setup.threads > 1)})"
        self.buffer_bytes = self._plan.bytes

    def weight_bytes(self, stored: StoredDtype) -> int:
        return sum(size for _, size in lay_out(self._machine, self._setup, stored).values())

    def device_memory(self) -> None:
        return None

    def join(self, meeting: Meeting, listener: socket | None) -> None:
        self._peers = peers.join(self._machine, meeting, listener)

    def load(self, weights: Weights, pages: int, advance: Callable[[float], None]) -> None:
        machine, program, layout = self._machine, self._setup.program, self._setup.layout
        self._weights = PackedWeights(machine, self._setup, weights, advance)
        lowering = Lowering(machine, self._weights, self._plan, layout, pages)
        for op in program.ops:
            getattr(machine.library, f"engine_add_{type(op).__name__.lower()}")(machine.handle, lowering.lower(op))
        head_dims = {op.layer: op.spec.head_dim for op in program.ops if isinstance(op, Attention)}
        self._caches = [Pages(lowering.caches[layer], head_dims.get(layer)) for layer in range(len(layout.layers))]
        self._logits = lowering.buffers[next(op.logits for op in program.ops if isinstance(op, Sample))]

    def step(self, chunks: Sequence[Chunk], draws: Sequence[Draw]) -> list[int]:
        return self._run(self._parts[0], chunks, draws)

    def draft(self, chunks: Sequence[Chunk], rows: Sequence[int], draws: Sequence[Draw]) -> list[int]:
        recalled = np.array(rows, np.int32)
        return self._run(self._parts[1], chunks, draws, recalled.ctypes.data)

    def sample(self, draws: Sequence[Draw]) -> list[int]:
        return self._run(self._parts[0][-1:], (), draws)

    def logits(self, row: int) -> NDArray[np.float32]:
        logits: NDArray[np.float32] = self._logits[row]
        return logits

    def matrix(self, matrix: Matrix) -> NDArray[np.float32]:
        return self._weights.unpack(matrix)

    def read_kv(self, pages: Sequence[int], tokens: int) -> list[Rows]:
        return [cache.read(pages, tokens) for cache in self._caches]

    def write_kv(self, pages: Sequence[int], rows: Sequence[Rows]) -> None:
        for cache, own in zip(self._caches, rows, strict=True):
            cache.write(pages, own)

    def close(self) -> None:
        self._machine.close()
        self._peers.close()
        self._caches, self._logits = [], np.empty((0, 0), np.float32)

    def _run(self, part: range, chunks: Sequence[Chunk], draws: Sequence[Draw], recalled: int = 0) -> list[int]:
        native_chunks = (structs.Chunk * len(chunks))(*map(_chunk, chunks))
        native_draws = (structs.Draw * len(draws))(*map(_draw, draws))
        step = structs.Step(native_chunks, native_draws, recalled, len(chunks), len(draws), part.start, part.stop)
        outcome = self._machine.library.engine_step(self._machine.handle, step)
        if outcome == OUTCOME["no_memory"]:
            raise MemoryError("no memory for a step's scratch space; lower max_num_batched_tokens")
        if outcome == OUTCOME["peer_lost"]:
            raise ConnectionError("the connection to another rank broke")
        return [draw.token for draw in native_draws]


def _chunk(chunk: Chunk) -> tuple[int, ...]:
    return chunk.tokens.buffer_info()[0], chunk.pages.buffer_info()[0], chunk.start, chunk.stop, chunk.logit_rows


def _draw(draw: Draw) -> Any:
    params = draw.params
    return structs.Draw(
        tokens=draw.tokens.buffer_info()[0],
        bias_tokens=draw.bias.tokens.buffer_info()[0],
        bias_values=draw.bias.values.buffer_info()[0],
        allowed=draw.allowed,
        allowed_bytes=len(draw.allowed or b""),
        uniform=draw.uniform,
        row=draw.row,
        prompt_length=draw.prompt_length,
        length=len(draw.tokens),
        bias_count=len(draw.bias.tokens),
        top_k=min(params.top_k, INT_MAX),
        temperature=0 if params.temperature < GREEDY_BELOW else params.temperature,
        top_p=max(params.top_p, 1e-30),  # stays above 0 as a float32
        min_p=params.min_p,
        presence_penalty=params.presence_penalty,
        frequency_penalty=params.frequency_penalty,
        repetition_penalty=params.repetition_penalty,
    )

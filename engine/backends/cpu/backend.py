"""Hands a Program to the native machine, op by op, and then runs each step in one call."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import Any, assert_never

import numpy as np
from numpy.typing import NDArray

from engine.backends.cpu.abi import STORAGE, structs
from engine.backends.cpu.machine import Machine
from engine.backends.cpu.packing import PackedWeights, lay_out
from engine.program import ops
from engine.program.backend import Setup
from engine.program.buffers import plan_buffers
from engine.program.step import GREEDY_BELOW, Chunk, Draw
from engine.program.weights import ARRAY_TYPES, StoredDtype, Weights
from engine.spec import CacheLayout

_INT_MAX = 2**31 - 1


class CpuBackend:
    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._machine = Machine(setup.threads)
        self._plan = plan_buffers(setup.program, setup.budget)
        self._buffers: list[NDArray[np.float32]] = []
        self.name = f"cpu ({self._machine.instruction_set}, {setup.threads} thread{'s' * (setup.threads > 1)})"
        self.buffer_bytes = self._plan.bytes

    def weight_bytes(self, stored: StoredDtype) -> int:
        return sum(size for _, size in lay_out(self._machine, self._setup, stored).values())

    def device_memory(self) -> None:
        return None

    def load(self, weights: Weights, layout: CacheLayout, pages: int, advance: Callable[[float], None]) -> None:
        self._weights = PackedWeights(self._machine, self._setup, weights, advance)
        self._buffers = [self._machine.allocate(shape, np.float32) for shape in self._plan.shapes]
        for op in self._setup.program.ops:
            add = getattr(self._machine.library, f"engine_add_{type(op).__name__.lower()}")
            add(self._machine.handle, self._lower(op, layout, pages))

    def step(self, chunks: Sequence[Chunk], draws: Sequence[Draw]) -> list[int]:
        native_chunks = (structs.Chunk * len(chunks))(*map(_chunk, chunks))
        native_draws = (structs.Draw * len(draws))(*map(_draw, draws))
        machine = self._machine
        if not machine.library.engine_step(machine.handle, native_chunks, len(chunks), native_draws, len(draws)):
            raise MemoryError("no memory for a step's scratch space; lower max_num_batched_tokens")
        return [draw.token for draw in native_draws]

    def logits(self, row: int) -> NDArray[np.float32]:
        logits: NDArray[np.float32] = self._buffers[self._plan.index[self._setup.program.logits]][row]
        return logits

    def close(self) -> None:
        self._machine.close()
        self._buffers.clear()

    def _lower(self, op: ops.Op, layout: CacheLayout, pages: int) -> Any:
        match op:
            case ops.Embed():
                return structs.Embed(self._address(op.out), self._weights.packed[op.table])
            case ops.Angles():
                frequencies = self._machine.constant(op.rope.frequencies, np.float64)
                return structs.Angles(self._address(op.out), frequencies, len(op.rope.frequencies), op.rope.magnitude)
            case ops.Linear():
                return self._linear(op)
            case ops.Attention():
                return self._attention(op, layout, pages)
            case ops.Select():
                return structs.Select(self._address(op.out), self._address(op.x), op.x.width)
            case ops.Sample():
                return structs.Sample(self._address(op.logits), op.logits.width)
        assert_never(op)

    def _linear(self, op: ops.Linear) -> Any:
        gains = [self._weights.vector(op.norm.gain)] if op.norm else []
        if op.matrix in self._weights.input_gains:
            gains.append(self._weights.input_gains[op.matrix])
        return structs.Linear(
            out=self._address(op.out),
            x=self._address(op.x),
            gain=self._machine.constant(np.prod(gains, axis=0)) if gains else None,
            bias=self._machine.constant(self._weights.vector(*op.bias)) if op.bias else None,
            residual=self._address(op.residual) if op.residual else None,
            matrix=self._weights.packed[op.matrix],
            norm_eps=op.norm.eps if op.norm else 0,
            on_logit_rows=op.x.rows == "logits",
        )

    def _attention(self, op: ops.Attention, layout: CacheLayout, pages: int) -> Any:
        dtype, kv_heads = layout.layers[op.layer].dtype, op.kv_map[-1] + 1
        cache = self._machine.allocate(layout.shape(op.layer, pages), ARRAY_TYPES[dtype])
        starts = [bisect_left(op.kv_map, head) for head in range(kv_heads + 1)]
        native = structs.Attention(
            out=self._address(op.out),
            qkv=self._address(op.qkv),
            angles=self._address(op.angles),
            group_starts=self._machine.constant(starts, np.int32),
            cache=cache.ctypes.data,
            storage=STORAGE[dtype],
            block_size=layout.block_size,
            kv_heads=kv_heads,
            head_dim=op.spec.head_dim,
            pairs=op.angles.width // 2,
            interleaved=op.interleaved,
            window=op.spec.window or _INT_MAX,
        )
        if op.qk_norm:
            gains = (self._weights.vector(norm.gain) for norm in op.qk_norm)
            native.q_gain, native.k_gain = map(self._machine.constant, gains)
            native.norm_eps = op.qk_norm[0].eps
        return native

    def _address(self, value: ops.Value) -> int:
        return self._buffers[self._plan.index[value]].ctypes.data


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
        top_k=min(params.top_k, _INT_MAX),
        temperature=0 if params.temperature < GREEDY_BELOW else params.temperature,
        top_p=max(params.top_p, 1e-30),  # stays above 0 as a float32
        min_p=params.min_p,
        presence_penalty=params.presence_penalty,
        frequency_penalty=params.frequency_penalty,
        repetition_penalty=params.repetition_penalty,
    )

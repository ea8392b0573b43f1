"""Interprets a Program, op by op."""

import math
from collections.abc import Callable, Sequence
from typing import assert_never

import ml_dtypes  # noqa: F401 - gives NumPy its bfloat16
import numpy as np
import paddle
from numpy.typing import NDArray

from engine.backends.paddle.attention import PagedCache, attend, rotate
from engine.backends.paddle.sampling import choose
from engine.program import ops
from engine.program.backend import Setup
from engine.program.buffers import plan_buffers
from engine.program.step import Chunk, Draw
from engine.program.weights import StoredDtype, Weights, widen
from engine.spec import CacheLayout, EngineError


def has_accelerator() -> bool:
    return bool(paddle.device.get_device() != "cpu")


class PaddleBackend:
    def __init__(self, setup: Setup, device: str | None) -> None:
        self._setup = setup
        self._device = device or paddle.device.get_device()
        try:
            with paddle.device.device_guard(self._device):
                paddle.zeros([1])
        except (ValueError, RuntimeError, OSError) as error:
            raise EngineError(f"Paddle cannot use device {self._device!r}: {error}") from None
        self._plan = plan_buffers(setup.program, setup.budget)
        self._weights: dict[ops.Tensor, paddle.Tensor] = {}
        self._caches: list[PagedCache] = []
        self._buffers: dict[int, paddle.Tensor] = {}
        self.name = f"paddle ({self._device})"
        self.buffer_bytes = self._plan.bytes

    def weight_bytes(self, stored: StoredDtype) -> int:
        return 4 * sum(math.prod(tensor.shape) for tensor in self._setup.program.tensors)

    def device_memory(self) -> int | None:
        return None if self._device == "cpu" else int(paddle.device.get_device_properties(self._device).total_memory)

    def load(self, weights: Weights, layout: CacheLayout, pages: int, advance: Callable[[float], None]) -> None:
        total = self.weight_bytes(weights.dtype)
        with paddle.device.device_guard(self._device):
            for tensor in self._setup.program.tensors:
                values = widen(weights.read(tensor))
                if len(tensor.shape) == 2 and self._setup.dtype != "auto":
                    values = values.astype(self._setup.dtype, copy=False)
                self._weights[tensor] = paddle.to_tensor(values.astype(np.float32, copy=False))
                advance(4 * values.size / total)
            self._caches = [PagedCache(layout, layer, pages) for layer in range(len(layout.layers))]

    def step(self, chunks: Sequence[Chunk], draws: Sequence[Draw]) -> list[int]:
        with paddle.device.device_guard(self._device), paddle.no_grad():
            for op in self._setup.program.ops:
                if isinstance(op, ops.Sample):
                    return [choose(self._value(op.logits)[draw.row], draw) for draw in draws]
                if op.out.rows == "logits" and not any(chunk.logit_rows for chunk in chunks):
                    break
                self._buffers[self._plan.index[op.out]] = self._run(op, chunks)
        return []

    def logits(self, row: int) -> NDArray[np.float32]:
        return np.asarray(self._value(self._setup.program.logits)[row].numpy())

    def close(self) -> None:
        self._weights, self._caches, self._buffers = {}, [], {}

    def _run(
        self, op: ops.Embed | ops.Angles | ops.Linear | ops.Attention | ops.Select, chunks: Sequence[Chunk]
    ) -> paddle.Tensor:
        match op:
            case ops.Embed():
                tokens = [token for chunk in chunks for token in chunk.tokens[chunk.start : chunk.stop]]
                return paddle.gather(self._weights[op.table.parts[0]], paddle.to_tensor(tokens))
            case ops.Angles():  # on the host: not every device has float64, and long contexts need it
                positions = [position for chunk in chunks for position in range(chunk.start, chunk.stop)]
                angles = np.outer(positions, op.rope.frequencies)
                return paddle.to_tensor(np.hstack([np.cos(angles), np.sin(angles)]) * op.rope.magnitude, "float32")
            case ops.Linear():
                return self._linear(op)
            case ops.Attention():
                return self._attention(op, chunks)
            case ops.Select():
                wanted = [
                    p >= chunk.stop - chunk.logit_rows for chunk in chunks for p in range(chunk.start, chunk.stop)
                ]
                return paddle.gather(self._value(op.x), paddle.to_tensor(np.flatnonzero(wanted)))
        assert_never(op)

    def _linear(self, op: ops.Linear) -> paddle.Tensor:
        x = self._normalise(self._value(op.x), op.norm) if op.norm else self._value(op.x)
        parts = [paddle.matmul(x, self._weights[part], transpose_y=True) for part in op.matrix.parts]
        if op.bias:
            parts = [part + self._weights[bias] for part, bias in zip(parts, op.bias, strict=True)]
        y = paddle.nn.functional.silu(parts[0]) * parts[1] if op.matrix.gated else paddle.concat(parts, axis=1)
        return y + self._value(op.residual) if op.residual else y

    def _attention(self, op: ops.Attention, chunks: Sequence[Chunk]) -> paddle.Tensor:
        heads, kv_heads, dim = len(op.kv_map), op.kv_map[-1] + 1, op.spec.head_dim
        fused = self._value(op.qkv).reshape([-1, heads + 2 * kv_heads, dim])
        q, k, v = paddle.split(fused, [heads, kv_heads, kv_heads], axis=1)
        if op.qk_norm:
            q, k = self._normalise(q, op.qk_norm[0]), self._normalise(k, op.qk_norm[1])
        q, k = (rotate(x, self._value(op.angles), op.interleaved) for x in (q, k))
        return attend(op, q, paddle.concat([k, v], axis=1), self._caches[op.layer], chunks)

    def _normalise(self, x: paddle.Tensor, norm: ops.Norm) -> paddle.Tensor:
        return x * paddle.rsqrt(x.square().mean(axis=-1, keepdim=True) + norm.eps) * self._weights[norm.gain]

    def _value(self, value: ops.Value) -> paddle.Tensor:
        return self._buffers[self._plan.index[value]]

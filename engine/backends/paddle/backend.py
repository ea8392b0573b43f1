"""Interprets a Program, op by op."""

import math
from collections.abc import Callable, Mapping, Sequence
from socket import socket
from typing import assert_never

import ml_dtypes  # noqa: F401 - gives NumPy its bfloat16
import numpy as np
import paddle
from numpy.typing import NDArray

from engine.backends.paddle import peers
from engine.backends.paddle.attention import attend, attend_latents, rotate
from engine.backends.paddle.cache import PagedCache
from engine.backends.paddle.device import default_device, free_bytes, place
from engine.backends.paddle.experts import mix_experts, route
from engine.backends.paddle.sampling import choose
from engine.config import CacheGroup
from engine.program import ops
from engine.program.backend import BackendConfig, KVRows, RankBackend, Rendezvous
from engine.program.buffers import plan_buffers
from engine.program.step import Batch, Chunk, SampleRequest
from engine.program.weights import StoredFormats, WeightSource, widen


class PaddleBackend(RankBackend):
    supports_async = False

    def __init__(self, setup: BackendConfig, device: str | None) -> None:
        self._setup = setup
        self.device = place(device or default_device(), setup.gpu_index)
        self._plan = plan_buffers(setup.program, setup.budget)
        self._subprograms = setup.program.subprograms
        self._weights: dict[ops.Tensor, paddle.Tensor] = {}
        self._caches: dict[int, PagedCache] = {}
        self._buffers: dict[int, paddle.Tensor] = {}
        self.name = f"paddle ({self.device})"
        self.buffer_bytes = self._plan.bytes

    def weight_bytes(self, stored: StoredFormats) -> int:
        return 4 * sum(math.prod(tensor.shape) for tensor in self._setup.program.tensors)

    def device_memory(self) -> int | None:
        return free_bytes(self.device)

    def join(self, rendezvous: Rendezvous, listener: socket | None) -> None:
        peers.join(rendezvous, listener, self.device)

    def load(
        self, weights: WeightSource, pool_sizes: Mapping[CacheGroup, int], advance: Callable[[float], None]
    ) -> None:
        program, layout, total = self._setup.program, self._setup.layout, self.weight_bytes(weights.stored_format)
        narrowed = {part for bank in program.matrix_groups for one in bank if one.min_bits < 32 for part in one.parts}
        with paddle.device.device_guard(self.device):
            for tensor in program.tensors:
                values = widen(weights.read(tensor))
                if tensor in narrowed:
                    dtype = (
                        weights.stored_format(tensor).float_dtype if self._setup.dtype == "auto" else self._setup.dtype
                    )
                    values = values.astype(dtype, copy=False)
                self._weights[tensor] = paddle.to_tensor(values.astype(np.float32, copy=False))
                advance(4 * values.size / total)
            for op in program.ops:
                if isinstance(op, ops.Attention):
                    width = 2 * op.kv_heads * op.spec.head_dim
                    self._caches[op.layer] = PagedCache(layout, op.layer, width, kv_heads=op.kv_heads)
                elif isinstance(op, ops.MLAAttention):
                    packed = op.spec.kv_lora_rank if op.spec.window else None
                    self._caches[op.layer] = PagedCache(layout, op.layer, op.compressed_kv.width, packed)

    def execute(self, program: str, batch: Batch) -> list[int]:
        needs_logits = any(chunk.logit_rows for chunk in batch.chunks)
        with paddle.device.device_guard(self.device), paddle.no_grad():
            for position in self._subprograms[program]:
                op = self._setup.program.ops[position]
                if isinstance(op, ops.Sample):
                    self._logits = op.logits
                elif isinstance(op, ops.SelectLogitRows) and not needs_logits:
                    break
                else:
                    self._buffers[self._plan.index[op.out]] = self._run(op, batch)
        return self.sample(batch.sample_requests)

    def sample(self, sample_requests: Sequence[SampleRequest]) -> list[int]:
        with paddle.device.device_guard(self.device):
            return [choose(self._value(self._logits)[request.row], request) for request in sample_requests]

    def logits(self, row: int) -> NDArray[np.float32]:
        return np.asarray(self._value(self._logits)[row].numpy())

    def matrix(self, matrix: ops.Matrix) -> NDArray[np.float32]:
        return np.concatenate([self._weights[part].numpy() for part in matrix.parts])

    def read_kv(self, pages: Sequence[int], tokens: int, group: CacheGroup | None = None) -> list[KVRows]:
        with paddle.device.device_guard(self.device):
            return [self._caches[layer].read(pages, tokens) for layer in self._setup.layout.layers_in(group)]

    def write_kv(self, pages: Sequence[int], rows: Sequence[KVRows], group: CacheGroup | None = None) -> None:
        with paddle.device.device_guard(self.device):
            for layer, layer_rows in zip(self._setup.layout.layers_in(group), rows, strict=True):
                self._caches[layer].write(pages, layer_rows)

    def close(self) -> None:
        self._weights, self._caches, self._buffers = {}, {}, {}

    def _run(self, op: ops.ComputeOp, batch: Batch) -> paddle.Tensor:
        chunks = batch.chunks
        match op:
            case ops.Embed():
                rows = np.concatenate([chunk.tokens[chunk.start : chunk.stop] for chunk in chunks]) - op.first_token
                held = rows.clip(0, op.table.outputs - 1)
                scales = paddle.to_tensor((rows == held)[:, None] * op.scale, "float32")
                return paddle.gather(self._weights[op.table.parts[0]], paddle.to_tensor(held)) * scales
            case ops.RopeTable():  # on the host: not every device has float64, and long contexts need it
                positions = [position for chunk in chunks for position in range(chunk.start, chunk.stop)]
                rope_table = np.outer(positions, op.rope.frequencies)
                return paddle.to_tensor(
                    np.hstack([np.cos(rope_table), np.sin(rope_table)]) * op.rope.magnitude, "float32"
                )
            case ops.Linear():
                x = self._normalise(self._value(op.x), op.norm) if op.norm else self._value(op.x)
                return self._add(self._multiply(x, op.matrix, op.bias), op.residual)
            case ops.HeadLinear():
                shares = zip(paddle.split(self._value(op.x), len(op.heads), axis=1), op.heads, strict=True)
                return paddle.concat([self._multiply(x[:, : matrix.columns], matrix) for x, matrix in shares], axis=1)
            case ops.RMSNorm():
                return self._add(self._normalise(self._value(op.x), op.norm), op.residual)
            case ops.Attention():
                return self._attention(op, chunks)
            case ops.MLAAttention():
                return self._latent(op, chunks)
            case ops.Route():
                return route(op.moe, self._value(op.x), self._weights[op.bias] if op.bias else None)
            case ops.Experts():
                x = self._normalise(self._value(op.x), op.norm)
                return self._add(mix_experts(op, x, self._value(op.routes), self._multiply), op.residual)
            case ops.SelectLogitRows():
                wanted = [
                    p >= chunk.stop - chunk.logit_rows for chunk in chunks for p in range(chunk.start, chunk.stop)
                ]
                return paddle.gather(self._value(op.x), paddle.to_tensor(np.flatnonzero(wanted)))
            case ops.LoadHiddenStates():
                return paddle.gather(self._value(op.x), paddle.to_tensor(batch.hidden_state_rows))
            case ops.AllReduce():
                return peers.all_reduce(self._value(op.x))
            case ops.GatherLogits():
                return peers.gather(self._value(op.x), op.widths)
        assert_never(op)

    def _multiply(self, x: paddle.Tensor, matrix: ops.Matrix, bias: Sequence[ops.Tensor | None] = ()) -> paddle.Tensor:
        parts = [paddle.matmul(x, self._weights[part], transpose_y=True) for part in matrix.parts]
        for index, added in enumerate(bias):
            if added:
                parts[index] = parts[index] + self._weights[added]
        return paddle.nn.functional.silu(parts[0]) * parts[1] if matrix.gated else paddle.concat(parts, axis=1)

    def _attention(self, op: ops.Attention, chunks: Sequence[Chunk]) -> paddle.Tensor:
        heads, fused = len(op.kv_map), self._value(op.qkv)
        counts = [heads, op.kv_heads, op.kv_heads, *[heads] * op.spec.gated]
        q, k, v, *gate = paddle.split(fused.reshape([len(fused), -1, op.spec.head_dim]), counts, axis=1)
        if op.qk_norm:
            q, k = self._normalise(q, op.qk_norm[0]), self._normalise(k, op.qk_norm[1])
        if op.rope_table:
            q, k = (rotate(x, self._value(op.rope_table), op.interleaved) for x in (q, k))
        out = attend(op, q, paddle.concat([k, v], axis=1), self._caches[op.layer], chunks)
        return out * paddle.nn.functional.sigmoid(gate[0].flatten(1)) if gate else out

    def _latent(self, op: ops.MLAAttention, chunks: Sequence[Chunk]) -> paddle.Tensor:
        latent, key = paddle.split(self._value(op.compressed_kv), [op.spec.kv_lora_rank, -1], axis=1)
        absorbed, queries = (self._value(x).reshape([len(latent), op.heads, -1]) for x in (op.absorbed, op.queries))
        turning = queries[:, :, op.spec.qk_nope_head_dim :], key.unsqueeze(1)
        queries, key = (rotate(x, self._value(op.rope_table), op.interleaved) for x in turning)
        rows = paddle.concat([self._normalise(latent, op.norm), key.squeeze(1)], axis=1)
        return attend_latents(op, paddle.concat([absorbed, queries], axis=2), rows, self._caches[op.layer], chunks)

    def _normalise(self, x: paddle.Tensor, norm: ops.Norm) -> paddle.Tensor:
        return x * paddle.rsqrt(x.square().mean(axis=-1, keepdim=True) + norm.eps) * self._weights[norm.gain]

    def _add(self, x: paddle.Tensor, residual: ops.Value | None) -> paddle.Tensor:
        return x + self._value(residual) if residual else x

    def _value(self, value: ops.Value) -> paddle.Tensor:
        return self._buffers[self._plan.index[value]]

"""The paddle backend, which interprets a Program one op at a time."""

import math
from collections.abc import Callable, Mapping, Sequence
from socket import socket
from typing import assert_never

import ml_dtypes  # noqa: F401 - gives NumPy its bfloat16
import numpy as np
import paddle
from numpy.typing import NDArray

from engine.backends.paddle import distributed
from engine.backends.paddle.activation import activate
from engine.backends.paddle.attention import apply_rope, paged_attention, paged_mla_attention
from engine.backends.paddle.delta_net import DeltaNetLayer
from engine.backends.paddle.device import default_device, free_bytes, resolve_device
from engine.backends.paddle.kv_cache import PagedCache
from engine.backends.paddle.lora import LoraAdapters
from engine.backends.paddle.moe import run_experts, select_experts
from engine.backends.paddle.pooling import pool
from engine.backends.paddle.sampling import sample_token
from engine.config import Activation, CacheGroup
from engine.config.cache import ITEM_BYTES
from engine.program import ops
from engine.program.backend import BackendConfig, KVRows, RankBackend, Rendezvous
from engine.program.buffers import plan_buffers
from engine.program.lora import LoraAdapter
from engine.program.step import Batch, Chunk, InputRows, SampleRequest
from engine.program.weights import StoredFormats, WeightSource, widen


class PaddleBackend(RankBackend):
    supports_async = False

    def __init__(self, config: BackendConfig, device: str | None) -> None:
        self._config = config
        self.device = resolve_device(device or default_device(), config.gpu_index)
        self._buffer_plan = plan_buffers(config.program, config.budget)
        self._subprograms = config.program.subprograms
        self._weights: dict[ops.Tensor, paddle.Tensor] = {}
        self._caches: dict[int, PagedCache] = {}
        self._recurrent_layers: dict[int, DeltaNetLayer] = {}
        self._adapters = LoraAdapters(config.program)
        self._buffers: dict[int, paddle.Tensor] = {}
        self.name = f"paddle ({self.device})"
        self.buffer_bytes = self._buffer_plan.bytes

    def weight_bytes(self, stored: StoredFormats) -> int:
        return ITEM_BYTES["float32"] * sum(math.prod(tensor.shape) for tensor in self._config.program.tensors)

    def device_memory(self) -> int | None:
        return free_bytes(self.device)

    def join(self, rendezvous: Rendezvous, listener: socket | None) -> None:
        distributed.join(rendezvous, listener, self.device)

    def load(
        self, weights: WeightSource, pool_sizes: Mapping[CacheGroup, int], advance: Callable[[float], None]
    ) -> None:
        with paddle.device.device_guard(self.device):
            self._load_weights(weights, advance)
            self._create_caches()

    def execute(self, program: str, batch: Batch) -> list[int]:
        needs_logits = any(chunk.logit_rows for chunk in batch.chunks)
        with paddle.device.device_guard(self.device), paddle.no_grad():
            for position in self._subprograms[program]:
                op = self._config.program.ops[position]
                if isinstance(op, ops.Sample):
                    self._logits = op.logits
                elif isinstance(op, ops.SelectLogitRows) and not needs_logits:
                    break
                else:
                    self._buffers[self._buffer_plan.index[op.out]] = self._run(op, batch)
        return self.sample(batch.sample_requests)

    def sample(self, sample_requests: Sequence[SampleRequest]) -> list[int]:
        with paddle.device.device_guard(self.device):
            return [sample_token(self._value(self._logits)[request.row], request) for request in sample_requests]

    def logits(self, row: int) -> NDArray[np.float32]:
        return np.asarray(self._value(self._logits)[row].numpy())

    def matrix(self, matrix: ops.Matrix) -> NDArray[np.float32]:
        return np.concatenate([self._weights[part].numpy() for part in matrix.parts])

    def read_kv(self, pages: Sequence[int], tokens: int, group: CacheGroup | None = None) -> list[KVRows]:
        with paddle.device.device_guard(self.device):
            return [self._caches[layer].read(pages, tokens) for layer in self._config.layout.layers_in(group)]

    def write_kv(self, pages: Sequence[int], rows: Sequence[KVRows], group: CacheGroup | None = None) -> None:
        with paddle.device.device_guard(self.device):
            for layer, layer_rows in zip(self._config.layout.layers_in(group), rows, strict=True):
                self._caches[layer].write(pages, layer_rows)

    def load_adapter(self, adapter_id: int, adapter: LoraAdapter) -> None:
        with paddle.device.device_guard(self.device):
            self._adapters.load(adapter_id, adapter)

    def unload_adapter(self, adapter_id: int) -> None:
        self._adapters.unload(adapter_id)

    def close(self) -> None:
        self._weights, self._caches, self._recurrent_layers, self._buffers = {}, {}, {}, {}

    def _load_weights(self, weights: WeightSource, advance: Callable[[float], None]) -> None:
        """Keeps every weight as float32, but first rounds the matrices to `dtype`, as the other backends do."""
        program = self._config.program
        total_bytes = self.weight_bytes(weights.stored_format)
        rounded_tensors: set[ops.Tensor] = set()
        for group in program.matrix_groups:
            for matrix in group:
                if matrix.min_bits < 32:
                    rounded_tensors.update(matrix.parts)

        for tensor in program.tensors:
            values = widen(weights.read(tensor))
            if tensor in rounded_tensors:
                dtype = self._config.dtype
                if dtype == "auto":
                    dtype = weights.stored_format(tensor).float_dtype
                values = values.astype(dtype, copy=False)
            self._weights[tensor] = paddle.to_tensor(values.astype(np.float32, copy=False))
            advance(ITEM_BYTES["float32"] * values.size / total_bytes)

    def _create_caches(self) -> None:
        layout = self._config.layout
        for op in self._config.program.ops:
            if isinstance(op, ops.Attention):
                width = 2 * op.kv_heads * op.spec.head_dim
                self._caches[op.layer] = PagedCache(layout, op.layer, width, kv_heads=op.kv_heads)
            elif isinstance(op, ops.MLAAttention):
                packed_latent_dim = op.spec.kv_lora_rank if op.spec.window else None
                self._caches[op.layer] = PagedCache(layout, op.layer, op.compressed_kv.width, packed_latent_dim)
            elif isinstance(op, ops.GatedDeltaNet):
                self._recurrent_layers[op.layer] = DeltaNetLayer(op, self._weights, layout.block_size)

    def _run(self, op: ops.ComputeOp, batch: Batch) -> paddle.Tensor:
        """Returns the output of one op. program/ops.py defines what each op computes."""
        chunks = batch.chunks
        match op:
            case ops.Embed():
                return self._add_residual(self._embed(op, chunks), op.residual)
            case ops.InputEmbeddings():
                return self._input_embeddings(op, batch.input_embeddings)
            case ops.RopeTable():
                return _rope_table(op, chunks)
            case ops.Linear():
                x = self._rms_norm(self._value(op.x), op.norm) if op.norm else self._value(op.x)
                product = self._multiply(x, op.matrix, op.bias, op.activation, self._adapters.update(op, x, chunks))
                return self._add_residual(product, op.residual)
            case ops.HeadLinear():
                return self._head_linear(op)
            case ops.RMSNorm():
                return self._add_residual(self._rms_norm(self._value(op.x), op.norm), op.residual)
            case ops.LayerNorm():
                gain, bias = self._weights[op.gain], self._weights[op.bias]
                return paddle.nn.functional.layer_norm(self._value(op.x), op.x.width, gain, bias, op.eps)
            case ops.Attention():
                return self._attention(op, chunks)
            case ops.MLAAttention():
                return self._mla_attention(op, chunks)
            case ops.GatedDeltaNet():
                return self._recurrent_layers[op.layer].run(self._value(op.qkvz), self._value(op.gates), chunks)
            case ops.SigmoidGate():
                return self._value(op.x) * paddle.nn.functional.sigmoid(self._value(op.gate))
            case ops.Route():
                return select_experts(op.moe, self._value(op.x), self._weights[op.bias] if op.bias else None)
            case ops.Experts():
                x = self._rms_norm(self._value(op.x), op.norm)
                return self._add_residual(run_experts(op, x, self._value(op.routes), self._multiply), op.residual)
            case ops.SelectLogitRows():
                return paddle.gather(self._value(op.x), paddle.to_tensor(_logit_rows(chunks)))
            case ops.Pool():
                return pool(op, self._value(op.x), chunks)
            case ops.LoadHiddenStates():
                return paddle.gather(self._value(op.x), paddle.to_tensor(batch.hidden_state_rows))
            case ops.AllReduce():
                return distributed.all_reduce(self._value(op.x))
            case ops.GatherLogits():
                return distributed.all_gather(self._value(op.x), op.widths)
        assert_never(op)

    def _embed(self, op: ops.Embed, chunks: Sequence[Chunk]) -> paddle.Tensor:
        indices = np.concatenate([_embedding_indices(op, chunk) for chunk in chunks])
        rows = indices - op.first_token
        valid_rows = rows.clip(0, op.table.outputs - 1)
        on_this_rank = rows == valid_rows
        scales = paddle.to_tensor(on_this_rank[:, None] * op.scale, "float32")
        return paddle.gather(self._weights[op.table.parts[0]], paddle.to_tensor(valid_rows)) * scales

    def _input_embeddings(self, op: ops.InputEmbeddings, inputs: InputRows | None) -> paddle.Tensor:
        if inputs is None:
            assert op.x, "the batch must give every row"
            return self._value(op.x)
        x = self._value(op.x) if op.x else paddle.zeros(inputs.values.shape)
        return paddle.scatter(x, paddle.to_tensor(list(inputs.rows)), paddle.to_tensor(inputs.values))

    def _multiply(
        self,
        x: paddle.Tensor,
        matrix: ops.Matrix,
        bias: Sequence[ops.Tensor | None] = (),
        activation: Activation | None = None,
        lora_update: paddle.Tensor | None = None,
    ) -> paddle.Tensor:
        parts = [paddle.matmul(x, self._weights[part], transpose_y=True) for part in matrix.parts]
        for index, part_bias in enumerate(bias):
            if part_bias:
                parts[index] = parts[index] + self._weights[part_bias]
        product = paddle.concat(parts, axis=1)
        if lora_update is not None:
            product = product + lora_update
        if activation is None:
            return product
        return activate(activation, *paddle.split(product, 2 if matrix.gated else 1, axis=1))

    def _head_linear(self, op: ops.HeadLinear) -> paddle.Tensor:
        head_inputs = paddle.split(self._value(op.x), len(op.heads), axis=1)
        outputs = []
        for x, matrix in zip(head_inputs, op.heads, strict=True):
            outputs.append(self._multiply(x[:, : matrix.columns], matrix))
        return paddle.concat(outputs, axis=1)

    def _attention(self, op: ops.Attention, chunks: Sequence[Chunk]) -> paddle.Tensor:
        num_heads = len(op.kv_map)
        head_counts = [num_heads, op.kv_heads, op.kv_heads]
        if op.spec.gated:
            head_counts.append(num_heads)
        qkv = self._value(op.qkv)
        parts = paddle.split(qkv.reshape([len(qkv), -1, op.spec.head_dim]), head_counts, axis=1)
        queries, keys, values = parts[:3]

        if op.qk_norm:
            query_norm, key_norm = op.qk_norm
            queries = self._rms_norm(queries, query_norm)
            keys = self._rms_norm(keys, key_norm)
        if op.rope_table:
            queries = apply_rope(queries, self._value(op.rope_table), op.interleaved)
            keys = apply_rope(keys, self._value(op.rope_table), op.interleaved)

        kv, sinks = paddle.concat([keys, values], axis=1), self._weights[op.sinks] if op.sinks else None
        output = paged_attention(op, queries, kv, self._caches[op.layer], chunks, sinks)
        if op.spec.gated:
            return output * paddle.nn.functional.sigmoid(parts[3].flatten(1))
        return output

    def _mla_attention(self, op: ops.MLAAttention, chunks: Sequence[Chunk]) -> paddle.Tensor:
        rope_table = self._value(op.rope_table)
        latent, rope_key = paddle.split(self._value(op.compressed_kv), [op.spec.kv_lora_rank, -1], axis=1)
        rope_key = apply_rope(rope_key.unsqueeze(1), rope_table, op.interleaved).squeeze(1)
        new_rows = paddle.concat([self._rms_norm(latent, op.norm), rope_key], axis=1)

        by_head = [len(latent), op.heads, -1]
        absorbed = self._value(op.absorbed).reshape(by_head)
        rope_queries = self._value(op.queries).reshape(by_head)[:, :, op.spec.qk_nope_head_dim :]
        queries = paddle.concat([absorbed, apply_rope(rope_queries, rope_table, op.interleaved)], axis=2)
        return paged_mla_attention(op, queries, new_rows, self._caches[op.layer], chunks)

    def _rms_norm(self, x: paddle.Tensor, norm: ops.Norm) -> paddle.Tensor:
        return x * paddle.rsqrt(x.square().mean(axis=-1, keepdim=True) + norm.eps) * self._weights[norm.gain]

    def _add_residual(self, x: paddle.Tensor, residual: ops.Value | None) -> paddle.Tensor:
        return x + self._value(residual) if residual else x

    def _value(self, value: ops.Value) -> paddle.Tensor:
        return self._buffers[self._buffer_plan.index[value]]


def _embedding_indices(op: ops.Embed, chunk: Chunk) -> NDArray[np.integer]:
    if op.index == "position":
        return np.arange(chunk.start, chunk.stop)
    if op.index == "segment":
        return (np.arange(chunk.start, chunk.stop) >= chunk.second_segment).astype(np.int64)
    return np.asarray(chunk.tokens[chunk.start : chunk.stop])


def _rope_table(op: ops.RopeTable, chunks: Sequence[Chunk]) -> paddle.Tensor:
    """Computes the table on the host, because long contexts need float64 angles and not every device has float64."""
    positions = np.concatenate([np.arange(chunk.start, chunk.stop) for chunk in chunks])
    angles = np.outer(positions, op.rope.frequencies)
    return paddle.to_tensor(np.hstack([np.cos(angles), np.sin(angles)]) * op.rope.magnitude, "float32")


def _logit_rows(chunks: Sequence[Chunk]) -> list[int]:
    """Returns the indices, among the batch's tokens, of those that need logits."""
    rows: list[int] = []
    end_row = 0
    for chunk in chunks:
        end_row += chunk.stop - chunk.start
        rows += range(end_row - chunk.logit_rows, end_row)
    return rows

"""Converts each op of a program to its struct in kernels/abi.h."""

import math
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any, assert_never

import numpy as np
from numpy.typing import NDArray

from engine.backends.cpu.abi import ACTIVATION_KIND, EMBED_INDEX, POOL_MODE, STORAGE, structs
from engine.backends.cpu.context import NativeContext
from engine.backends.cpu.packing import PackedWeights
from engine.backends.cpu.pages import Int16Cache, PagedCache
from engine.config import Activation, CacheGroup, CacheLayout
from engine.config.cache import FP8_GROUP, FP8_PEAK_FLOOR, ITEM_BYTES, PACKED
from engine.program import ops
from engine.program.buffers import BufferPlan

INT_MAX = 2**31 - 1
_MIN_WEIGHT_SUM = 1e-37  # still above 0 as a float32


class Lowering:
    """Builds the ops' structs, and allocates the activation buffers and KV caches that they point into."""

    def __init__(
        self,
        context: NativeContext,
        weights: PackedWeights,
        plan: BufferPlan,
        layout: CacheLayout,
        pool_sizes: Mapping[CacheGroup, int],
        *,
        int8_attention: bool,
    ) -> None:
        self._context = context
        self._weights = weights
        self._layout = layout
        self._pool_sizes = pool_sizes
        self._int8_attention = int8_attention
        buffers = [context.allocate(shape, np.float32) for shape in plan.shapes]
        self.buffers: dict[ops.Value, NDArray[np.float32]] = {value: buffers[i] for value, i in plan.index.items()}
        self._num_lora_ops = 0
        self.caches: dict[int, PagedCache | Int16Cache] = {}  # by layer; filled in as the attention ops are lowered
        self.attends_in_int8 = False  # whether any attention op that has been lowered multiplies in int8

    def lower(self, op: ops.Op) -> list[Any]:
        """Returns the structs that compute an op, in order."""
        return self._linear(op) if isinstance(op, ops.Linear) else [self._lower_to_one_struct(op)]

    def _lower_to_one_struct(self, op: ops.Op) -> Any:
        assert not isinstance(op, ops.Linear)
        match op:
            case ops.Embed():
                return self._embed(op)
            case ops.InputEmbeddings():
                return structs.InputEmbeddings(out=self._address(op.out), x=self._address(op.x), width=op.out.width)
            case ops.RopeTable():
                return self._rope_table(op)
            case ops.HeadLinear():
                return self._head_linear(op)
            case ops.RMSNorm():
                return self._rms_norm(op)
            case ops.LayerNorm():
                return self._layer_norm(op)
            case ops.Attention():
                return self._attention(op)
            case ops.MLAAttention():
                return self._mla_attention(op)
            case ops.GatedDeltaNet():
                return self._gated_delta_net(op)
            case ops.SigmoidGate():
                addresses = map(self._address, (op.out, op.x, op.gate))
                return structs.SigmoidGate(*addresses, width=op.x.width, on_logit_rows=op.x.rows == "logits")
            case ops.Route():
                return self._route(op)
            case ops.Experts():
                return self._experts(op)
            case ops.SelectLogitRows():
                return structs.SelectLogitRows(out=self._address(op.out), x=self._address(op.x), width=op.x.width)
            case ops.Pool():
                return structs.Pool(self._address(op.out), self._address(op.x), op.x.width, POOL_MODE[op.mode])
            case ops.LoadHiddenStates():
                return structs.LoadHiddenStates(out=self._address(op.out), x=self._address(op.x), width=op.x.width)
            case ops.AllReduce():
                return self._all_reduce(op)
            case ops.GatherLogits():
                return self._gather_logits(op)
            case ops.Sample():
                return structs.Sample(logits=self._address(op.logits), vocab_size=op.logits.width)
        assert_never(op)

    def _embed(self, op: ops.Embed) -> Any:
        (table,) = self._group_matrices(ops.MatrixGroup([op.table]), None)
        return structs.Embed(
            out=self._address(op.out),
            table=table.matrix,
            first_token=op.first_token,
            scale=op.scale,
            gain=table.gain,
            residual=self._address(op.residual),
            index=EMBED_INDEX[op.index],
        )

    def _rope_table(self, op: ops.RopeTable) -> Any:
        return structs.RopeTable(
            out=self._address(op.out),
            frequencies=self._context.constant(op.rope.frequencies, np.float64),
            rope_pairs=len(op.rope.frequencies),
            magnitude=op.rope.magnitude,
        )

    def _linear(self, op: ops.Linear) -> list[Any]:
        """Returns a struct for each segment of the matrix. Each fills its own columns of the output."""
        linears = [self._lora(op, op.lora_update)] if op.lora_update else []
        first_part = first_column = 0
        for segment in self._weights.segments(op.matrix):
            (weights,) = self._group_matrices(ops.MatrixGroup([segment]), op.norm)
            linear = structs.Linear(
                out=self._address(op.out, first_column),
                x=self._address(op.x),
                gain=weights.gain,
                bias=self._bias(segment, op.bias[first_part : first_part + len(segment.parts)]),
                residual=self._address(op.residual, first_column),
                matrix=weights.matrix,
                norm_eps=op.norm.eps if op.norm else 0,
                on_logit_rows=op.x.rows == "logits",
                activation=_activation(op.activation),
                out_width=op.out.width,
                lora_update=self._address(op.lora_update, first_column),
            )
            linears.append(linear)
            first_part += len(segment.parts)
            first_column += segment.outputs
        return linears

    def _lora(self, op: ops.Linear, update: ops.Value) -> Any:
        """Lora ops are numbered in the order of `adapted_ops`."""
        self._num_lora_ops += 1
        return structs.Lora(
            out=self._address(update),
            x=self._address(op.x),
            gain=self._vector(op.norm.gain) if op.norm else None,
            index=self._num_lora_ops - 1,
            x_width=op.x.width,
            out_width=update.width,
            norm_eps=op.norm.eps if op.norm else 0,
            on_logit_rows=op.x.rows == "logits",
        )

    def _head_linear(self, op: ops.HeadLinear) -> Any:
        return structs.HeadLinear(
            out=self._address(op.out),
            x=self._address(op.x),
            heads=self._group_matrices(op.heads, None),
            num_heads=len(op.heads),
            x_width=op.x.width // len(op.heads),
        )

    def _rms_norm(self, op: ops.RMSNorm) -> Any:
        return structs.RMSNorm(
            out=self._address(op.out),
            x=self._address(op.x),
            gain=self._vector(op.norm.gain),
            residual=self._address(op.residual),
            width=op.x.width,
            norm_eps=op.norm.eps,
            on_logit_rows=op.x.rows == "logits",
        )

    def _layer_norm(self, op: ops.LayerNorm) -> Any:
        return structs.LayerNorm(
            out=self._address(op.out),
            x=self._address(op.x),
            gain=self._vector(op.gain),
            bias=self._vector(op.bias),
            width=op.x.width,
            norm_eps=op.eps,
            on_logit_rows=op.x.rows == "logits",
        )

    def _attention(self, op: ops.Attention) -> Any:
        group_starts = [bisect_left(op.kv_map, kv_head) for kv_head in range(op.kv_heads + 1)]
        struct = structs.Attention(
            out=self._address(op.out),
            qkv=self._address(op.qkv),
            rope_table=self._address(op.rope_table),
            group_starts=self._context.constant(group_starts, np.int32),
            storage=STORAGE[self._layout.layers[op.layer].dtype],
            block_size=self._layout.block_size,
            kv_heads=op.kv_heads,
            head_dim=op.spec.head_dim,
            rope_pairs=op.rope_table.width // 2 if op.rope_table else 0,
            interleaved=op.interleaved,
            window=op.spec.window or INT_MAX,
            gated=op.spec.gated,
            scale=op.spec.scale,
            cache_group=self._cache_group(op.layer),
            sinks=self._vector(op.sinks) if op.sinks else None,
            bidirectional=not op.spec.causal,
        )
        if op.qk_norm:
            q_norm, k_norm = op.qk_norm
            struct.q_gain = self._vector(q_norm.gain)
            struct.k_gain = self._vector(k_norm.gain)
            struct.norm_eps = q_norm.eps
        self._allocate_attention_cache(op, struct)
        return struct

    def _allocate_attention_cache(self, op: ops.Attention, struct: Any) -> None:
        """A float16 cache is kept as int16 codes where that is faster, unless the weights are as precise as float16."""
        width = 2 * op.kv_heads * op.spec.head_dim
        num_pages = self._pool_sizes[self._layout.layer_groups[op.layer]]
        int16_bytes = self._context.library.engine_int16_cache_bytes(struct, num_pages)
        if not (int16_bytes and struct.storage == STORAGE["float16"] and self._weights.is_low_precision):
            struct.cache = self._allocate_cache(op.layer, width, head_dim=op.spec.head_dim)
            return
        self._layout.check_row(op.layer, width)
        struct.storage = STORAGE["int16"]
        struct.allows_int8 = self._int8_attention
        self.attends_in_int8 |= bool(self._context.library.engine_attends_in_int8(struct))
        struct.cache = self._context.allocate((int16_bytes,), np.uint8).ctypes.data
        self.caches[op.layer] = Int16Cache(self._context, struct, num_pages)

    def _mla_attention(self, op: ops.MLAAttention) -> Any:
        struct = structs.MLAAttention(
            out=self._address(op.out),
            absorbed=self._address(op.absorbed),
            queries=self._address(op.queries),
            compressed_kv=self._address(op.compressed_kv),
            rope_table=self._address(op.rope_table),
            gain=self._vector(op.norm.gain),
            storage=STORAGE[self._layout.layers[op.layer].dtype],
            block_size=self._layout.block_size,
            heads=op.heads,
            latent_dim=op.spec.kv_lora_rank,
            query_dim=op.spec.qk_head_dim,
            rope_pairs=op.spec.qk_rope_head_dim // 2,
            interleaved=op.interleaved,
            window=op.spec.window or INT_MAX,
            scale_group_size=FP8_GROUP,
            min_absmax=FP8_PEAK_FLOOR,
            norm_eps=op.norm.eps,
            scale=op.spec.scale,
            cache_group=self._cache_group(op.layer),
        )
        width = self._context.library.engine_mla_row_width(struct)
        struct.cache = self._allocate_cache(op.layer, width, PACKED if op.spec.window else None)
        return struct

    def _gated_delta_net(self, op: ops.GatedDeltaNet) -> Any:
        spec, block_size = op.spec, self._layout.block_size
        conv_weights = np.concatenate([self._weights.vector(part) for part in op.conv_weights])
        row_width = math.ceil(op.heads * spec.state_per_head / block_size)
        return structs.GatedDeltaNet(
            out=self._address(op.out),
            qkvz=self._address(op.qkvz),
            gates=self._address(op.gates),
            conv_weights=self._context.constant(conv_weights.reshape(-1, spec.conv_kernel).T),
            decay_rates=self._context.constant(np.exp(self._weights.vector(op.log_decay_rate))),
            decay_biases=self._vector(op.decay_bias),
            gain=self._vector(op.norm.gain),
            states=self._allocate_cache(op.layer, row_width, "float32"),
            page_floats=row_width * block_size,
            block_size=block_size,
            heads=op.heads,
            values_per_key=spec.values_per_key,
            key_dim=spec.key_dim,
            value_dim=spec.value_dim,
            conv_kernel=spec.conv_kernel,
            norm_eps=op.norm.eps,
            cache_group=self._cache_group(op.layer),
        )

    def _route(self, op: ops.Route) -> Any:
        moe = op.moe
        return structs.Route(
            out=self._address(op.out),
            x=self._address(op.x),
            bias=self._vector(op.bias) if op.bias else None,
            num_experts=moe.experts,
            top_k=moe.active,
            num_groups=moe.groups,
            top_k_groups=moe.active_groups,
            softmax=moe.scoring == "softmax",
            min_weight_sum=max(moe.norm_floor, _MIN_WEIGHT_SUM) if moe.norm_floor else 0,
            scale=moe.scale,
            on_logit_rows=op.x.rows == "logits",
        )

    def _experts(self, op: ops.Experts) -> Any:
        ups, downs = self._group_matrices(op.ups, op.norm), self._group_matrices(op.downs, None)
        for expert, biases in enumerate(op.up_biases):
            ups[expert].bias = self._bias(op.ups[expert], biases)
        for expert, bias in enumerate(op.down_biases):
            downs[expert].bias = self._vector(bias)
        return structs.Experts(
            out=self._address(op.out),
            x=self._address(op.x),
            routes=self._address(op.routes),
            residual=self._address(op.residual),
            hidden=self._address(op.hidden),
            expert_outputs=self._address(op.expert_outputs),
            ups=ups,
            downs=downs,
            activation=_activation(op.activation),
            first_expert=op.first_expert,
            num_local_experts=len(op.ups),
            top_k=op.moe.active,
            width=op.x.width,
            norm_eps=op.norm.eps,
            on_logit_rows=op.x.rows == "logits",
        )

    def _all_reduce(self, op: ops.AllReduce) -> Any:
        return structs.AllReduce(
            out=self._address(op.out), x=self._address(op.x), width=op.x.width, on_logit_rows=op.x.rows == "logits"
        )

    def _gather_logits(self, op: ops.GatherLogits) -> Any:
        shard_starts = self._context.constant([0, *accumulate(op.widths)], np.int32)
        return structs.GatherLogits(out=self._address(op.out), x=self._address(op.x), shard_starts=shard_starts)

    def _group_matrices(self, group: ops.MatrixGroup, norm: ops.Norm | None) -> Any:
        """Returns an array of GroupMatrix. Each `gain` is the norm's weight times that matrix's input scales."""
        norm_gain = self._weights.vector(norm.gain) if norm else 1
        shared_gain = self._context.constant(norm_gain) if norm else None
        memory = self._context.allocate((len(group),), structs.GroupMatrix)
        entries = (structs.GroupMatrix * len(group)).from_buffer(memory)
        for entry, matrix in zip(entries, group, strict=True):
            input_scales = self._weights.input_scales.get(matrix)
            entry.gain = shared_gain if input_scales is None else self._context.constant(norm_gain * input_scales)
            entry.matrix = self._weights.packed[matrix]
            entry.bias = None
        return entries

    def _allocate_cache(self, layer: int, width: int, dtype: str | None = None, head_dim: int | None = None) -> int:
        """Checks that the layout's row is the one that the kernel will read, and returns the address of a new cache."""
        self._layout.check_row(layer, width, dtype)
        item_bytes = ITEM_BYTES[self._layout.layers[layer].dtype]
        num_pages = self._pool_sizes[self._layout.layer_groups[layer]]
        memory = self._context.allocate(self._layout.shape(layer, num_pages), f"u{item_bytes}")
        self.caches[layer] = PagedCache(memory, head_dim)
        return memory.ctypes.data

    def _cache_group(self, layer: int) -> int:
        return self._layout.groups.index(self._layout.layer_groups[layer])

    def _vector(self, tensor: ops.Tensor) -> int:
        return self._context.constant(self._weights.vector(tensor))

    def _bias(self, matrix: ops.Matrix, biases: Sequence[ops.Tensor | None]) -> int | None:
        """Returns the address of the biases of a matrix's parts, with zeros for a part that has none."""
        if not any(biases):
            return None
        vectors = [
            self._weights.vector(bias) if bias else np.zeros(part.shape[0])
            for bias, part in zip(biases, matrix.parts, strict=True)
        ]
        return self._context.constant(np.concatenate(vectors))

    def _address(self, value: ops.Value | None, first_column: int = 0) -> int | None:
        return self.buffers[value][:, first_column:].ctypes.data if value else None


def _activation(activation: Activation | None) -> Any:
    if activation is None:
        return structs.Activation(kind=ACTIVATION_KIND["identity"])
    return structs.Activation(kind=ACTIVATION_KIND[activation.kind], alpha=activation.alpha, limit=activation.limit)

"""Turns each op into the struct that the kernels take."""

from bisect import bisect_left
from collections.abc import Mapping
from itertools import accumulate
from typing import Any, assert_never

import numpy as np
from numpy.typing import NDArray

from engine.backends.cpu.abi import STORAGE, structs
from engine.backends.cpu.machine import Machine
from engine.backends.cpu.packing import PackedWeights
from engine.config import CacheGroup, CacheLayout
from engine.config.cache import FP8_GROUP, FP8_PEAK_FLOOR, ITEM_BYTES, PACKED
from engine.program import ops
from engine.program.buffers import BufferPlan

INT_MAX = 2**31 - 1


class Lowering:
    """Allocates the buffers and caches that the structs point into."""

    def __init__(
        self,
        machine: Machine,
        weights: PackedWeights,
        plan: BufferPlan,
        layout: CacheLayout,
        pool_sizes: Mapping[CacheGroup, int],
    ) -> None:
        self._machine, self._weights, self._layout, self._pool_sizes = machine, weights, layout, pool_sizes
        buffers = [machine.allocate(shape, np.float32) for shape in plan.shapes]
        self.buffers: dict[ops.Value, NDArray[np.float32]] = {value: buffers[i] for value, i in plan.index.items()}
        self.caches: dict[int, NDArray[Any]] = {}

    def lower(self, op: ops.Op) -> Any:
        at, constant = self._address, self._machine.constant
        match op:
            case ops.Embed():
                (table,) = self._members(ops.MatrixGroup([op.table]), None)
                return structs.Embed(at(op.out), table.matrix, op.first_token, op.scale, table.gain)
            case ops.RopeTable():
                frequencies = constant(op.rope.frequencies, np.float64)
                return structs.RopeTable(at(op.out), frequencies, len(op.rope.frequencies), op.rope.magnitude)
            case ops.Linear():
                return self._linear(op)
            case ops.HeadLinear():
                members, count = self._members(op.heads, None), len(op.heads)
                return structs.HeadLinear(at(op.out), at(op.x), members, count, op.x.width // count)
            case ops.RMSNorm():
                pointers = at(op.out), at(op.x), self._vector(op.norm.gain), at(op.residual)
                return structs.RMSNorm(*pointers, op.x.width, op.norm.eps, op.x.rows == "logits")
            case ops.Attention():
                return self._attention(op)
            case ops.MLAAttention():
                return self._latent(op)
            case ops.Route():
                return self._route(op)
            case ops.Experts():
                return self._experts(op)
            case ops.SelectLogitRows():
                return structs.SelectLogitRows(at(op.out), at(op.x), op.x.width)
            case ops.LoadHiddenStates():
                return structs.LoadHiddenStates(at(op.out), at(op.x), op.x.width)
            case ops.AllReduce():
                return structs.AllReduce(at(op.out), at(op.x), op.x.width, op.x.rows == "logits")
            case ops.GatherLogits():
                return structs.GatherLogits(at(op.out), at(op.x), constant([0, *accumulate(op.widths)], np.int32))
            case ops.Sample():
                return structs.Sample(at(op.logits), op.logits.width)
        assert_never(op)

    def _linear(self, op: ops.Linear) -> Any:
        (member,) = self._members(ops.MatrixGroup([op.matrix]), op.norm)
        biases = [
            self._weights.vector(bias) if bias else np.zeros(part.shape[0])
            for bias, part in zip(op.bias, op.matrix.parts, strict=True)
        ]
        return structs.Linear(
            out=self._address(op.out),
            x=self._address(op.x),
            gain=member.gain,
            bias=self._machine.constant(np.concatenate(biases)) if any(op.bias) else None,
            residual=self._address(op.residual),
            matrix=member.matrix,
            norm_eps=op.norm.eps if op.norm else 0,
            on_logit_rows=op.x.rows == "logits",
        )

    def _attention(self, op: ops.Attention) -> Any:
        dtype, kv_heads = self._layout.layers[op.layer].dtype, op.kv_heads
        starts = [bisect_left(op.kv_map, head) for head in range(kv_heads + 1)]
        native = structs.Attention(
            out=self._address(op.out),
            qkv=self._address(op.qkv),
            rope_table=self._address(op.rope_table),
            group_starts=self._machine.constant(starts, np.int32),
            cache=self._cache(op.layer, 2 * kv_heads * op.spec.head_dim, packed=False),
            storage=STORAGE[dtype],
            block_size=self._layout.block_size,
            kv_heads=kv_heads,
            head_dim=op.spec.head_dim,
            pairs=op.rope_table.width // 2 if op.rope_table else 0,
            interleaved=op.interleaved,
            window=op.spec.window or INT_MAX,
            gated=op.spec.gated,
            may_round=self._weights.are_coarse,
            scale=op.spec.scale,
            cache_group=self._cache_group(op.layer),
        )
        if op.qk_norm:
            native.q_gain, native.k_gain = (self._vector(norm.gain) for norm in op.qk_norm)
            native.norm_eps = op.qk_norm[0].eps
        return native

    def _latent(self, op: ops.MLAAttention) -> Any:
        native = structs.MLAAttention(
            *map(self._address, (op.out, op.absorbed, op.queries, op.compressed_kv, op.rope_table)),
            gain=self._vector(op.norm.gain),
            storage=STORAGE[self._layout.layers[op.layer].dtype],
            block_size=self._layout.block_size,
            heads=op.heads,
            latent_dim=op.spec.kv_lora_rank,
            query_dim=op.spec.qk_head_dim,
            pairs=op.spec.qk_rope_head_dim // 2,
            interleaved=op.interleaved,
            window=op.spec.window or INT_MAX,
            group=FP8_GROUP,
            peak_floor=FP8_PEAK_FLOOR,
            norm_eps=op.norm.eps,
            scale=op.spec.scale,
            cache_group=self._cache_group(op.layer),
        )
        width = self._machine.library.engine_latent_width(native)
        native.cache = self._cache(op.layer, width, packed=op.spec.window is not None)
        return native

    def _route(self, op: ops.Route) -> Any:
        moe = op.moe
        return structs.Route(
            out=self._address(op.out),
            x=self._address(op.x),
            bias=self._vector(op.bias) if op.bias else None,
            experts=moe.experts,
            active=moe.active,
            groups=moe.groups,
            active_groups=moe.active_groups,
            softmax=moe.scoring == "softmax",
            norm_floor=max(moe.norm_floor, 1e-37) if moe.norm_floor else 0,  # stays above 0 as a float32
            scale=moe.scale,
            on_logit_rows=op.x.rows == "logits",
        )

    def _experts(self, op: ops.Experts) -> Any:
        return structs.Experts(
            *map(self._address, (op.out, op.x, op.routes, op.residual, op.hidden, op.expert_outputs)),
            ups=self._members(op.ups, op.norm),
            downs=self._members(op.downs, None),
            first=op.first_expert,
            count=len(op.ups),
            active=op.moe.active,
            width=op.x.width,
            norm_eps=op.norm.eps,
            on_logit_rows=op.x.rows == "logits",
        )

    def _members(self, bank: ops.MatrixGroup, norm: ops.Norm | None) -> Any:
        gain = self._weights.vector(norm.gain) if norm else 1
        common = self._machine.constant(gain) if norm else None
        members = (structs.Member * len(bank)).from_buffer(self._machine.allocate((len(bank),), structs.Member))
        for member, matrix in zip(members, bank, strict=True):
            balance = self._weights.input_gains.get(matrix)
            member.gain = common if balance is None else self._machine.constant(gain * balance)
            member.matrix = self._weights.packed[matrix]
        return members

    def _cache(self, layer: int, width: int, *, packed: bool) -> int:
        """`width` and `packed` are how the kernel will read a row."""
        self._layout.check_row(layer, width, PACKED if packed else None)
        item_bytes = ITEM_BYTES[self._layout.layers[layer].dtype]
        num_pages = self._pool_sizes[self._layout.layer_groups[layer]]
        self.caches[layer] = self._machine.allocate(self._layout.shape(layer, num_pages), f"u{item_bytes}")
        return self.caches[layer].ctypes.data

    def _cache_group(self, layer: int) -> int:
        return self._layout.groups.index(self._layout.layer_groups[layer])

    def _vector(self, tensor: ops.Tensor) -> int:
        return self._machine.constant(self._weights.vector(tensor))

    def _address(self, value: ops.Value | None) -> int | None:
        return self.buffers[value].ctypes.data if value else None

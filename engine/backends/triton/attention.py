"""Chooses tile sizes for attention, and builds the launches of an Attention or MLAAttention op.

The constants here are estimates. They come from the compiler's reports of registers and shared memory, not from timing.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from engine.backends.triton.device import GpuInfo
from engine.backends.triton.kernels.attention import merge_attn_states, paged_attention
from engine.backends.triton.kernels.reshape_and_cache import concat_and_cache_mla, reshape_and_cache
from engine.backends.triton.launch import Launch, cdiv, next_power_of_2, num_warps_for
from engine.backends.triton.memory import Arena, Buffer
from engine.backends.triton.split_kv import Tiling, Tilings
from engine.backends.triton.step_metadata import StepMetadata
from engine.backends.triton.weights import DeviceWeights
from engine.config import CacheLayout, StepBudget
from engine.config.cache import FP8_GROUP, ITEM_BYTES, PACKED
from engine.program.ops import Attention, MLAAttention

_CACHE_WRITE_ELEMENTS = 1024  # for each program of four warps, which is one 16-byte load of 16-bit values a thread
_MERGE_BLOCK_SPLITS = 32  # with the next constant, a tile of partial results that stays in registers
_MERGE_BLOCK_DIM = 128
_PREFILL_BLOCK_M = 128  # the largest query tile whose float32 accumulator stays in registers at head_dim 128
_LARGE_SHARED_MEMORY = 200 << 10  # separates an H100 (227 KiB for a thread block) from an A100 (163 KiB)
# The load of the page numbers takes half of the pipeline, which leaves two blocks of keys and values in flight.
_NUM_STAGES = 5
# Several decode programs share an SM, to hide each other's memory latency. MLA's programs are larger, so fewer fit.
_DECODE_PROGRAMS_PER_SM = 4
_MLA_DECODE_PROGRAMS_PER_SM = 2


class TileConfig(NamedTuple):
    """The launch configuration of the attention kernel."""

    block_m: int  # the rows of a query tile. Each is a pair of a token and a query head.
    tile_heads: int  # the query heads of each token in a tile
    block_n: int  # the cached positions in each iteration
    num_warps: int
    num_stages: int


class AttentionLayer:
    """The sizes, dtypes and tile configurations of one layer's attention. MLA counts as having one KV head."""

    def __init__(
        self, op: Attention | MLAAttention, layout: CacheLayout, dtype: str, budget: StepBudget, gpu_info: GpuInfo
    ) -> None:
        # `slot_stride` is the number of elements that the cache holds for each token.
        if isinstance(op, Attention):
            self.kv_map = op.kv_map
            self.num_kv_heads = op.kv_heads
            self.head_dim = op.spec.head_dim
            self.rope_dim = 0
            self.is_packed = False
            self.slot_stride = 2 * op.kv_heads * self.head_dim
        else:
            self.kv_map = (0,) * op.heads
            self.num_kv_heads = 1
            self.head_dim = op.spec.kv_lora_rank
            self.rope_dim = op.spec.qk_rope_head_dim
            self.is_packed = op.spec.window is not None
            self.slot_stride = op.compressed_kv.width
            if self.is_packed:
                scale_bytes = self.head_dim // FP8_GROUP * ITEM_BYTES["float32"]
                self.slot_stride = self.head_dim + scale_bytes + self.rope_dim * ITEM_BYTES["bfloat16"]
        layout.check_row(op.layer, self.slot_stride, PACKED if self.is_packed else None)

        self.gpu_info = gpu_info
        self.window = op.spec.window
        self.scale = op.spec.scale
        self.page_size = layout.block_size
        self.cache_group = layout.groups.index(layout.layer_groups[op.layer])
        kv_dtype = layout.layers[op.layer].dtype
        self.cache_dtype = "uint8" if kv_dtype == "fp8" else kv_dtype
        self.dot_dtype = _dot_dtype(dtype, kv_dtype)

        self.num_heads = len(self.kv_map)
        self.first_query_heads = np.searchsorted(self.kv_map, np.arange(self.num_kv_heads + 1)).astype(np.int32)
        self.max_queries_per_kv = int(np.diff(self.first_query_heads).max())
        self.decode_tile = self._choose_tile(self.max_queries_per_kv * budget.tokens_per_seq, is_decode=True)
        self.prefill_tile = self._choose_tile(_PREFILL_BLOCK_M, is_decode=False)

    def tiles_per_kv_head(self, tile: TileConfig) -> int:
        return cdiv(self.max_queries_per_kv, tile.tile_heads)

    def programs_per_item(self, tile: TileConfig) -> int:
        return self.num_kv_heads * self.tiles_per_kv_head(tile)

    def _choose_tile(self, wanted_rows: int, is_decode: bool) -> TileConfig:
        """Returns a tile whose accumulator stays in registers, and whose keys and values fit shared memory twice.

        Triton divides a tile's positions among the warps if they outnumber its rows, and otherwise gives each warp 16
        rows. With most other shapes, several warps would compute the same scores.
        """
        dim = max(next_power_of_2(self.head_dim), 16)
        max_block_m = 64 if is_decode or dim > 128 else _PREFILL_BLOCK_M
        block_m = min(max(next_power_of_2(wanted_rows), 16), max_block_m)
        block_n = 64
        num_warps = 8 if block_m == 128 else 4
        num_stages = _NUM_STAGES
        if self.dot_dtype == "float32":
            block_m = 16
            block_n = max(min(4096 // dim, 64), 16)
            num_warps = 4
            num_stages = 2
        elif dim == 512 and block_m > 16 and self.gpu_info.shared_bytes > _LARGE_SHARED_MEMORY:
            block_m = 32
            block_n = 32 if self.is_packed else 64  # dequantising 64 packed rows would spill registers
            num_warps = 8
        elif dim > 256:
            block_m = 16
            block_n = max(16384 // dim, 16)
        return TileConfig(block_m, min(self.max_queries_per_kv, block_m), block_n, num_warps, num_stages)


def _dot_dtype(model_dtype: str, kv_dtype: str) -> str:
    """Returns the dtype of attention's dots. It follows the cache, so that keys go straight to the tensor cores."""
    if model_dtype == "float32":
        return "float32"
    return {"fp8": "float16", PACKED: "bfloat16"}.get(kv_dtype, kv_dtype)


def choose_tilings(layers: list[AttentionLayer], budget: StepBudget, gpu_info: GpuInfo) -> Tilings:
    """Returns tilings that suit every layer, so that all layers can share a step's work items."""

    def tiling(tiles: list[TileConfig], max_tokens: int, programs_per_sm: int) -> Tiling:
        programs_per_item = max(layer.programs_per_item(tile) for layer, tile in zip(layers, tiles, strict=True))
        tile_tokens = min(tile.block_m // tile.tile_heads for tile in tiles)
        target_items = max(programs_per_sm * gpu_info.num_sms // programs_per_item, 1)
        return Tiling(min(tile_tokens, max_tokens), target_items)

    programs_per_sm = _MLA_DECODE_PROGRAMS_PER_SM if layers[0].rope_dim else _DECODE_PROGRAMS_PER_SM
    decode = tiling([layer.decode_tile for layer in layers], budget.tokens_per_seq, programs_per_sm)
    prefill = tiling([layer.prefill_tile for layer in layers], budget.max_step_tokens, programs_per_sm=1)
    return Tilings(decode, prefill, budget)


@dataclass(frozen=True)
class AttentionLowering:
    """Builds one layer's launches for a bucket of `rows` tokens: the cache write, attention, and the split-KV merge."""

    layer: AttentionLayer
    cache: Buffer
    metadata: StepMetadata
    weights: DeviceWeights
    arena: Arena
    rows: int
    has_prefill: bool

    def attention(self, op: Attention, out: Buffer, qkv: Buffer, rope_table: Buffer | None) -> Iterator[Launch]:
        layer = self.layer
        queries = self.arena.reserve("queries", self.rows * layer.num_heads * layer.head_dim, layer.dot_dtype)
        q_norm, k_norm = op.qk_norm or (None, None)
        qkv_heads = layer.num_heads + 2 * layer.num_kv_heads
        block_heads = max(_CACHE_WRITE_ELEMENTS // next_power_of_2(layer.head_dim), 1)
        yield Launch(
            reshape_and_cache,
            (self.rows, cdiv(qkv_heads, block_heads)),
            num_warps=4,
            q_out=queries,
            cache=self.cache,
            qkv=qkv,
            rope_table=rope_table,
            q_norm_weight=self.weights.vector(q_norm.gain) if q_norm else None,
            k_norm_weight=self.weights.vector(k_norm.gain) if k_norm else None,
            pages=self.metadata[f"pages_{layer.cache_group}"],
            positions=self.metadata["positions"],
            q_norm_eps=q_norm.eps if q_norm else None,
            k_norm_eps=k_norm.eps if k_norm else None,
            NUM_HEADS=layer.num_heads,
            NUM_KV_HEADS=layer.num_kv_heads,
            HEAD_DIM=layer.head_dim,
            QKV_STRIDE=op.qkv.width,
            PAIRS=op.rope_table.width // 2 if op.rope_table else 0,
            INTERLEAVED=op.interleaved,
            PAGE_SIZE=layer.page_size,
            BLOCK_HEADS=block_heads,
        )
        if op.spec.gated:
            yield from self._attend(out, queries, gates=qkv[qkv_heads * layer.head_dim :], gate_stride=op.qkv.width)
        else:
            yield from self._attend(out, queries)

    def mla(
        self,
        op: MLAAttention,
        out: Buffer,
        absorbed: Buffer,
        queries: Buffer,
        compressed_kv: Buffer,
        rope_table: Buffer,
    ) -> Iterator[Launch]:
        layer = self.layer
        rope_queries = self.arena.reserve("queries", self.rows * layer.num_heads * layer.rope_dim, layer.dot_dtype)
        block_heads = max(_CACHE_WRITE_ELEMENTS // next_power_of_2(layer.rope_dim), 1)
        yield Launch(
            concat_and_cache_mla,
            (self.rows, cdiv(layer.num_heads, block_heads)),
            num_warps=4,
            q_rope_out=rope_queries,
            cache=self.cache,
            queries=queries,
            compressed_kv=compressed_kv,
            rope_table=rope_table,
            norm_weight=self.weights.vector(op.norm.gain),
            pages=self.metadata[f"pages_{layer.cache_group}"],
            positions=self.metadata["positions"],
            norm_eps=op.norm.eps,
            NUM_HEADS=layer.num_heads,
            LATENT_DIM=layer.head_dim,
            ROPE_DIM=layer.rope_dim,
            NOPE_DIM=op.spec.qk_nope_head_dim,
            SLOT_STRIDE=layer.slot_stride,
            PAIRS=op.rope_table.width // 2,
            INTERLEAVED=op.interleaved,
            PACKED=layer.is_packed,
            PAGE_SIZE=layer.page_size,
            BLOCK_HEADS=block_heads,
        )
        yield from self._attend(out, absorbed, rope_queries=rope_queries)

    def _attend(
        self,
        out: Buffer,
        queries: Buffer,
        rope_queries: Buffer | None = None,
        gates: Buffer | None = None,
        gate_stride: int = 0,
    ) -> Iterator[Launch]:
        layer, metadata, tilings = self.layer, self.metadata, self.metadata.tilings
        num_partials = (tilings.decode.max_partials + tilings.prefill.max_partials) * layer.num_heads
        partial_out = self.arena.reserve("partial_out", num_partials * layer.head_dim, "float32")
        partial_lse = self.arena.reserve("partial_lse", num_partials, "float32")
        first_query_heads = self.weights.constant(
            layer.kv_map, len(layer.first_query_heads), "int32", lambda _: layer.first_query_heads
        )

        passes = []
        if self.has_prefill:
            passes.append((metadata["prefill_items"], tilings.max_prefill_items(self.rows), layer.prefill_tile))
        passes.append((metadata["decode_items"], tilings.max_decode_items(self.rows), layer.decode_tile))
        for work_items, max_items, tile in passes:
            yield Launch(
                paged_attention,
                (max_items * layer.programs_per_item(tile),),
                num_warps=tile.num_warps,
                num_stages=tile.num_stages,
                out=out,
                partial_out=partial_out,
                partial_lse=partial_lse,
                queries=queries,
                rope_queries=rope_queries,
                gates=gates,
                cache=self.cache,
                work_items=work_items,
                page_tables=metadata["page_tables"],
                first_query_heads=first_query_heads,
                scale_log2=layer.scale * math.log2(math.e),
                window=layer.window,
                NUM_HEADS=layer.num_heads,
                HEAD_DIM=layer.head_dim,
                ROPE_DIM=layer.rope_dim,
                SLOT_STRIDE=layer.slot_stride,
                GATE_STRIDE=gate_stride,
                PACKED=layer.is_packed,
                PAGE_SIZE=layer.page_size,
                CACHE_GROUP=layer.cache_group,
                NUM_CACHE_GROUPS=len(metadata.cache_groups),
                TILE_HEADS=tile.tile_heads,
                TILES_PER_KV_HEAD=layer.tiles_per_kv_head(tile),
                PROGRAMS_PER_ITEM=layer.programs_per_item(tile),
                BLOCK_M=tile.block_m,
                BLOCK_N=tile.block_n,
                HAS_FP8=layer.gpu_info.has_fp8,
            )

        max_merge_items = tilings.max_merge_items(self.rows, self.has_prefill)
        if max_merge_items:
            block_dim = min(next_power_of_2(layer.head_dim), _MERGE_BLOCK_DIM)
            yield Launch(
                merge_attn_states,
                (max_merge_items, layer.num_heads, cdiv(layer.head_dim, block_dim)),
                num_warps=num_warps_for(_MERGE_BLOCK_SPLITS * block_dim // 2),
                out=out,
                partial_out=partial_out,
                partial_lse=partial_lse,
                gates=gates,
                merge_items=metadata["merge_items"],
                NUM_HEADS=layer.num_heads,
                HEAD_DIM=layer.head_dim,
                GATE_STRIDE=gate_stride,
                BLOCK_SPLITS=_MERGE_BLOCK_SPLITS,
                BLOCK_DIM=block_dim,
            )

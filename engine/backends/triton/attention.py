"""The launches of an Attention or a MLAAttention op, and the shapes of their tiles."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from engine.backends.triton.device import GpuInfo
from engine.backends.triton.kernels import attention, caching
from engine.backends.triton.launch import Argument, Launch, blocks, power_of_two, warps_for
from engine.backends.triton.memory import Arena, Buffer
from engine.backends.triton.table import StepTable
from engine.backends.triton.tiles import Tiling, Tilings
from engine.backends.triton.weights import DeviceWeights
from engine.config import CacheLayout, StepBudget
from engine.config.cache import FP8_GROUP, ITEM_BYTES, PACKED
from engine.program.ops import Attention, MLAAttention

_PLACED_VALUES = 1024  # that one program of the cache write takes
_MERGED_PARTS, _MERGED_DIMS = 32, 128
_ROOMY_BYTES = 200 << 10  # of shared memory
_STAGES = 5  # half go to the page numbers, which leaves two blocks of keys and values on their way


class _Shape(NamedTuple):
    lanes: int  # pairs of token and query head
    heads: int  # of those
    positions: int
    warps: int
    stages: int


class Layer:
    """One layer's attention. Its dots take the cache's own 16-bit type, so that keys go straight to tensor cores."""

    def __init__(
        self, op: Attention | MLAAttention, layout: CacheLayout, dtype: str, budget: StepBudget, gpu_info: GpuInfo
    ) -> None:
        if isinstance(op, Attention):
            self.kv_map, self.dim, self.rope, self.packed = op.kv_map, op.spec.head_dim, 0, False
            self.kv_heads, width = op.kv_heads, 2 * op.kv_heads * self.dim
        else:
            self.kv_map, self.dim, self.rope = (0,) * op.heads, op.spec.kv_lora_rank, op.spec.qk_rope_head_dim
            self.kv_heads, self.packed, width = 1, op.spec.window is not None, op.compressed_kv.width
            if self.packed:
                width = self.dim + self.dim // FP8_GROUP * ITEM_BYTES["float32"] + self.rope * ITEM_BYTES["bfloat16"]
        layout.check_row(op.layer, width, PACKED if self.packed else None)
        stored = layout.layers[op.layer].dtype
        self.window, self.row, self.page, self.gpu_info = op.spec.window, width, layout.block_size, gpu_info
        self.scale = op.spec.scale
        self.cache_group = layout.groups.index(layout.layer_groups[op.layer])
        self.stored = "uint8" if stored == "fp8" else stored
        self.dots = "float32" if dtype == "float32" else {"fp8": "float16", PACKED: "bfloat16"}.get(stored, stored)
        self.first_heads = np.searchsorted(self.kv_map, np.arange(self.kv_heads + 1)).astype(np.int32)
        self.group = int(np.diff(self.first_heads).max())
        self.thin, self.wide = self._shape(self.group * budget.tokens_per_seq, thin=True), self._shape(128, thin=False)

    def programs(self, shape: _Shape) -> int:
        """For one item."""
        return self.kv_heads * blocks(self.group, shape.heads)

    def _shape(self, lanes: int, thin: bool) -> _Shape:
        """The output tile must stay in registers, and keys and values must fit shared memory twice.

        Warps share out a tile's positions if those outnumber its lanes, and otherwise its lanes, 16 to each. In most
        other shapes, several warps would compute the same scores.
        """
        dim, exact = max(power_of_two(self.dim), 16), self.dots == "float32"
        lanes = min(max(power_of_two(lanes), 16), 64 if thin or dim > 128 else 128)
        positions, warps = 64, 8 if lanes == 128 else 4
        if exact:
            lanes, positions, warps = 16, max(min((1 << 12) // dim, 64), 16), 4
        elif dim == 512 and lanes > 16 and self.gpu_info.shared_bytes > _ROOMY_BYTES:
            lanes, positions, warps = 32, 32 if self.packed else 64, 8  # unpacking 64 rows would spill
        elif dim > 256:
            lanes, positions = 16, max((1 << 14) // dim, 16)
        return _Shape(lanes, min(self.group, lanes), positions, warps, 2 if exact else _STAGES)


def tilings_of(layers: list[Layer], budget: StepBudget, gpu_info: GpuInfo) -> Tilings:
    """One for all layers. Several thin programs share a multiprocessor, and so hide each other's waits for memory."""

    def tiling(shapes: list[_Shape], most: int, waves: int) -> Tiling:
        programs = max(map(Layer.programs, layers, shapes))
        tokens = min(most, *(shape.lanes // shape.heads for shape in shapes))
        return Tiling(tokens, max(waves * gpu_info.multiprocessors // programs, 1))

    thin = tiling([layer.thin for layer in layers], budget.tokens_per_seq, 2 if layers[0].rope else 4)
    return Tilings(thin, tiling([layer.wide for layer in layers], budget.max_step_tokens, 1), budget)


@dataclass(frozen=True)
class Attending:
    """For a step of `rows` rows, which has wide tiles too if it is `mixed`."""

    layer: Layer
    cache: Buffer
    table: StepTable
    weights: DeviceWeights
    arena: Arena
    rows: int
    mixed: bool

    def heads(self, op: Attention, out: Buffer, qkv: Buffer, rope_table: Buffer | None) -> Iterator[Launch]:
        layer, heads, kv_heads = self.layer, len(op.kv_map), op.kv_heads
        queries = self.arena.reserve("queries", self.rows * heads * layer.dim, layer.dots)
        named = self._placing(op, rope_table)
        named |= {"queries": queries, "qkv": qkv, "KV_HEADS": kv_heads, "QKV": op.qkv.width}
        for name, norm in zip(("query", "key"), op.qk_norm or (None, None), strict=True):
            named[f"{name}_gain"] = self.weights.vector(norm.gain) if norm else None
            named[f"{name}_eps"] = norm.eps if norm else None
        block = max(_PLACED_VALUES // power_of_two(layer.dim), 1)
        yield Launch(caching.place_heads, (self.rows, blocks(heads + 2 * kv_heads, block)), 4, 1, BLOCK=block, **named)
        gates = qkv[(heads + 2 * kv_heads) * layer.dim :] if op.spec.gated else None
        yield from self._attend(out, queries, None, gates, op.qkv.width * op.spec.gated)

    def latents(
        self, op: MLAAttention, out: Buffer, absorbed: Buffer, queries: Buffer, row: Buffer, rope_table: Buffer
    ) -> Iterator[Launch]:
        layer = self.layer
        turned = self.arena.reserve("queries", self.rows * op.heads * layer.rope, layer.dots)
        named = self._placing(op, rope_table) | {"turned": turned, "queries": queries, "compressed": row}
        named |= {"gain": self.weights.vector(op.norm.gain), "eps": op.norm.eps}
        named |= {"ROPE": layer.rope, "PLAIN": op.spec.qk_nope_head_dim, "ROW": layer.row, "PACKED": layer.packed}
        block = max(_PLACED_VALUES // power_of_two(layer.rope), 1)
        yield Launch(caching.place_latent, (self.rows, blocks(op.heads, block)), 4, 1, BLOCK=block, **named)
        yield from self._attend(out, absorbed, turned, None, 0)

    def _placing(self, op: Attention | MLAAttention, rope_table: Buffer | None) -> dict[str, Argument]:
        pages = self.table[f"pages {self.layer.cache_group}"]
        named: dict[str, Argument] = {"cache": self.cache, "pages": pages, "PAGE": self.layer.page}
        named |= {"positions": self.table["positions"], "HEADS": len(self.layer.kv_map), "DIM": self.layer.dim}
        return named | {
            "rope_table": rope_table,
            "PAIRS": op.rope_table.width // 2 if op.rope_table else 0,
            "INTERLEAVED": op.interleaved,
        }

    def _attend(
        self, out: Buffer, queries: Buffer, turned: Buffer | None, gates: Buffer | None, gate_stride: int
    ) -> Iterator[Launch]:
        layer, table, tilings, heads = self.layer, self.table, self.table.tilings, len(self.layer.kv_map)
        slots = (tilings.thin.slots + tilings.wide.slots) * heads
        both: dict[str, Argument] = {"out": out, "gates": gates, "HEADS": heads, "DIM": layer.dim}
        both |= {"partials": self.arena.reserve("partials", slots * layer.dim, "float32"), "GATE_STRIDE": gate_stride}
        both |= {"masses": self.arena.reserve("masses", slots, "float32")}
        firsts = self.weights.constant(layer.kv_map, len(layer.first_heads), "int32", lambda _: layer.first_heads)
        named = both | {"queries": queries, "turned": turned, "cache": self.cache, "tables": table["tables"]}
        named |= {"first_heads": firsts, "scale": layer.scale * math.log2(math.e), "window": layer.window}
        named |= {"ROPE": layer.rope, "ROW": layer.row, "PACKED": layer.packed, "PAGE": layer.page}
        named |= {"CACHE_GROUP": layer.cache_group, "CACHE_GROUPS": len(table.cache_groups)}
        kinds = [("wide", layer.wide, tilings.wide_items(self.rows))] * self.mixed
        for name, shape, items in [*kinds, ("thin", layer.thin, tilings.thin_items(self.rows))]:
            named |= {"items": table[name], "BLOCK_M": shape.lanes, "BLOCK_N": shape.positions}
            named |= {"TILE_HEADS": shape.heads, "HEAD_TILES": blocks(layer.group, shape.heads)}
            named |= {"PROGRAMS": layer.programs(shape), "HAS_FP8": layer.gpu_info.has_fp8}
            yield Launch(attention.attend, (items * layer.programs(shape),), shape.warps, shape.stages, **named)
        if merges := tilings.merges(self.rows, self.mixed):
            block = min(power_of_two(layer.dim), _MERGED_DIMS)
            both |= {"merges": table["merges"], "BLOCK_PARTS": _MERGED_PARTS, "BLOCK": block}
            grid = merges, heads, blocks(layer.dim, block)
            yield Launch(attention.merge, grid, warps_for(_MERGED_PARTS * block // 2), 1, **both)

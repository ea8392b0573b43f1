"""The layout of the KV cache: each layer's row width, dtype and cache group. All of it follows from the config."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from engine.config.errors import EngineError, check_choice, check_integer
from engine.config.model import HeadAttention, LatentAttention, LinearAttention
from engine.config.shard import ShardPlan

FLOAT_DTYPES = ("float32", "bfloat16", "float16")
KV_DTYPES = (*FLOAT_DTYPES, "fp8")  # fp8 is float8 e4m3fn; weights/kv_scales.py keeps values within its range
PACKED = "uint8"  # the dtype of the rows of a sliding-window MLA layer, which mix several number formats
ITEM_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2, "fp8": 1, PACKED: 1}
FP8_MAX = 448.0
FP8_GROUP = 128  # the number of latent values that share one scale in a packed row
FP8_PEAK_FLOOR = 1e-4  # a group's scale is max(its largest magnitude, FP8_PEAK_FLOOR) / FP8_MAX


def pages_for(num_tokens: int, block_size: int) -> int:
    """Returns the number of pages that hold `num_tokens` tokens."""
    return -(-num_tokens // block_size)


class CacheGroup(NamedTuple):
    """Identifies the layers that need the same past tokens. They share a page pool, and a sequence's page table."""

    window: int | None  # None for full attention
    # A page then holds a sequence's whole recurrent state. scheduling/recurrent_states.py describes its page table.
    is_recurrent: bool = False

    def first_needed_page(self, position: int, block_size: int) -> int:
        """Returns the index of the first page that is needed to compute the page of `position`, or a later one."""
        if self.window is None:
            return 0
        return max(position // block_size - pages_for(self.window, block_size), 0)

    def max_pages_per_sequence(self, max_step_tokens: int, block_size: int) -> int | None:
        """Returns the most pages that one sequence holds at a time, or None if that grows with its length.

        The window has two steps' tokens on top, because a step may be scheduled before the previous one has ended.
        """
        if self.window is None:
            return None
        return pages_for(self.window, block_size) + pages_for(2 * max_step_tokens, block_size) + 1


FULL_ATTENTION = CacheGroup(window=None)
RECURRENT_STATE = CacheGroup(window=None, is_recurrent=True)


@dataclass(frozen=True)
class LayerCache:
    """The row that one token stores in one layer. A recurrent layer spreads its state over all rows of a page."""

    width: int
    dtype: str

    @property
    def row_bytes(self) -> int:
        return self.width * ITEM_BYTES[self.dtype]


@dataclass(frozen=True)
class CacheLayout:
    """The KV cache of one rank. A page holds `block_size` tokens in every layer of one cache group."""

    layers: tuple[LayerCache, ...]
    block_size: int
    layer_groups: tuple[CacheGroup, ...]  # the group of each layer

    @classmethod
    def for_plan(cls, plan: ShardPlan, kv_dtype: str, block_size: int) -> "CacheLayout":
        check_choice("kv_cache_dtype", kv_dtype, KV_DTYPES)
        check_integer("block_size", block_size, 1)
        layers = tuple(_layer_cache(plan, layer, kv_dtype, block_size) for layer in range(len(plan.model.layers)))
        layer_groups = tuple(
            CacheGroup(layer.attention.window, isinstance(layer.attention, LinearAttention))
            for layer in plan.model.layers
        )
        return cls(layers, block_size, layer_groups)

    @classmethod
    def combined(cls, layouts: Sequence["CacheLayout"]) -> "CacheLayout":
        """Returns a layout with the layers of all `layouts`, for ranks or models that share one memory."""
        layers = tuple(layer for layout in layouts for layer in layout.layers)
        layer_groups = tuple(group for layout in layouts for group in layout.layer_groups)
        return cls(layers, layouts[0].block_size, layer_groups)

    @property
    def groups(self) -> list[CacheGroup]:
        """The distinct cache groups, in the order of their first layers."""
        return list(dict.fromkeys(self.layer_groups))

    def layers_in(self, group: CacheGroup | None) -> list[int]:
        """Returns the indices of the layers in `group`, or of all layers if it is None."""
        return [layer for layer, layer_group in enumerate(self.layer_groups) if group in (None, layer_group)]

    def token_bytes(self, group: CacheGroup) -> int:
        """Returns the bytes that one token takes in the layers of `group`."""
        return sum(self.layers[layer].row_bytes for layer in self.layers_in(group))

    @property
    def page_bytes(self) -> int:
        """The bytes of one page of every group together."""
        return self.block_size * sum(layer.row_bytes for layer in self.layers)

    def pages_for(self, num_tokens: int) -> int:
        return pages_for(num_tokens, self.block_size)

    def pages_in(self, memory_bytes: int) -> int:
        """Returns how many pages each group can have in `memory_bytes`, if all groups have equally many."""
        return memory_bytes // self.page_bytes

    def shape(self, layer: int, num_pages: int) -> tuple[int, int, int]:
        """Returns the shape of a layer's buffer. The order of the elements within a page is the backend's choice."""
        return num_pages, self.block_size, self.layers[layer].width

    def row_parts(self, plan: ShardPlan) -> list[slice]:
        """Returns, for each layer, which bytes of the unsharded model's row the rank of `plan` holds."""
        parts = []
        for layer, row in enumerate(self.layers):
            if isinstance(plan.model.layers[layer].attention, LatentAttention):
                parts.append(slice(0, row.row_bytes))
                continue
            heads = plan.kv_heads(layer)
            head_bytes = row.row_bytes // len(heads)
            parts.append(slice(heads.start * head_bytes, heads.stop * head_bytes))
        return parts

    def check_row(self, layer: int, width: int, dtype: str | None = None) -> None:
        """Refuses a buffer that a kernel would overrun or misread. With no `dtype`, the kernel reads any KV dtype."""
        row = self.layers[layer]
        readable_dtypes = [dtype] if dtype else KV_DTYPES
        if row.width != width or row.dtype not in readable_dtypes:
            raise EngineError(
                f"layer {layer}'s cache has rows of {row.width} x {row.dtype}, "
                f"but its attention needs {width} x {dtype or 'a KV dtype'}"
            )


def _layer_cache(plan: ShardPlan, layer: int, kv_dtype: str, block_size: int) -> LayerCache:
    attention = plan.model.layers[layer].attention
    if isinstance(attention, LinearAttention):  # rounding errors would add up in a state, so it is never narrower
        return LayerCache(-(-len(plan.query_heads(layer)) * attention.state_per_head // block_size), "float32")
    if isinstance(attention, HeadAttention):
        return LayerCache(2 * len(plan.kv_heads(layer)) * attention.head_dim, kv_dtype)
    if attention.window is None:
        return LayerCache(attention.kv_lora_rank + attention.qk_rope_head_dim, kv_dtype)
    return _packed_latent_row(attention, layer)


def _packed_latent_row(attention: LatentAttention, layer: int) -> LayerCache:
    """The row holds the latent as float8 e4m3fn, a float32 scale for each group of it, and the RoPE key as bfloat16."""
    num_scales, remainder = divmod(attention.kv_lora_rank, FP8_GROUP)
    if remainder:
        nearest = " or ".join(str(count * FP8_GROUP) for count in (num_scales, num_scales + 1) if count)
        raise EngineError(
            f"layer {layer} is an MLA window layer, whose kv_lora_rank must be a multiple of {FP8_GROUP}, "
            f"such as {nearest}; it is {attention.kv_lora_rank}"
        )
    scale_bytes = num_scales * ITEM_BYTES["float32"]
    rope_bytes = attention.qk_rope_head_dim * ITEM_BYTES["bfloat16"]
    return LayerCache(attention.kv_lora_rank + scale_bytes + rope_bytes, PACKED)

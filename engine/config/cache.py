"""CacheLayout: each layer's row width, dtype and bytes, from the config alone."""

from dataclasses import dataclass

from engine.config.errors import EngineError, check_choice, check_integer
from engine.config.model import HeadAttention, LatentAttention
from engine.config.shard import ShardPlan

FLOAT_DTYPES = ("float32", "bfloat16", "float16")
KV_DTYPES = (*FLOAT_DTYPES, "fp8")  # fp8 is float8 e4m3fn; weights/kv_scales.py keeps values within its range
PACKED = "uint8"  # the dtype of an MLA window row
ITEM_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2, "fp8": 1, PACKED: 1}
FP8_MAX = 448.0
FP8_GROUP = 128  # latent values that share one scale in a window row
FP8_PEAK_FLOOR = 1e-4  # a group's scale is its largest magnitude, or this if it is more, over FP8_MAX


@dataclass(frozen=True)
class LayerCache:
    """What one token keeps in one layer."""

    width: int
    dtype: str

    @property
    def row_bytes(self) -> int:
        return self.width * ITEM_BYTES[self.dtype]


@dataclass(frozen=True)
class CacheLayout:
    """One rank's KV cache. A page holds `block_size` tokens in every layer, and layers may differ."""

    layers: tuple[LayerCache, ...]
    block_size: int

    @classmethod
    def of(cls, plan: ShardPlan, kv_dtype: str, block_size: int) -> "CacheLayout":
        check_choice("kv_cache_dtype", kv_dtype, KV_DTYPES)
        check_integer("block_size", block_size, 1)
        layers = tuple(_layer_cache(plan, layer, kv_dtype) for layer in range(len(plan.model.layers)))
        return cls(layers, block_size)

    @property
    def page_bytes(self) -> int:
        return self.block_size * sum(layer.row_bytes for layer in self.layers)

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def pages_in(self, memory_bytes: int) -> int:
        return memory_bytes // self.page_bytes

    def shape(self, layer: int, pages: int) -> tuple[int, int, int]:
        """Of a layer's buffer. The order of the elements within one page is the backend's choice."""
        return pages, self.block_size, self.layers[layer].width

    def row_parts(self, plan: ShardPlan) -> list[slice]:
        """For each layer, the bytes of the whole model's row that this layout's rank holds."""
        parts = []
        for layer, row in enumerate(self.layers):
            heads = plan.kv_heads(layer) if isinstance(plan.model.layers[layer].attention, HeadAttention) else range(1)
            head_bytes = row.row_bytes // len(heads)
            parts.append(slice(heads.start * head_bytes, heads.stop * head_bytes))
        return parts

    def check_row(self, layer: int, width: int, dtype: str | None = None) -> None:
        """Refuses a buffer that a kernel would overrun or misread. With no `dtype`, the kernel reads any KV dtype."""
        row = self.layers[layer]
        if row.width != width or row.dtype not in ([dtype] if dtype else KV_DTYPES):
            raise EngineError(
                f"layer {layer}'s cache has rows of {row.width} x {row.dtype}, "
                f"but its attention needs {width} x {dtype or 'a KV dtype'}"
            )


def _layer_cache(plan: ShardPlan, layer: int, kv_dtype: str) -> LayerCache:
    attention = plan.model.layers[layer].attention
    if isinstance(attention, HeadAttention):
        return LayerCache(2 * len(plan.kv_heads(layer)) * attention.head_dim, kv_dtype)
    if attention.window is None:
        return LayerCache(attention.kv_lora_rank + attention.qk_rope_head_dim, kv_dtype)
    return _window_row(attention, layer)


def _window_row(attention: LatentAttention, layer: int) -> LayerCache:
    """Bytes: the latent as float8 e4m3fn, a float32 scale for each group of it, then the RoPE part as bfloat16."""
    groups, rest = divmod(attention.kv_lora_rank, FP8_GROUP)
    if rest:
        nearest = " or ".join(str(count * FP8_GROUP) for count in (groups, groups + 1) if count)
        raise EngineError(
            f"layer {layer} is an MLA window layer, whose kv_lora_rank must be a multiple of {FP8_GROUP}, "
            f"such as {nearest}; it is {attention.kv_lora_rank}"
        )
    scales, rope = groups * ITEM_BYTES["float32"], attention.qk_rope_head_dim * ITEM_BYTES["bfloat16"]
    return LayerCache(attention.kv_lora_rank + scales + rope, PACKED)

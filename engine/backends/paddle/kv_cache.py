"""One layer's paged KV cache, and the formats in which it stores a token's row.

A row of ordinary attention is the keys of all KV heads and then their values, in the cache's dtype. A row of MLA is the
latent and then the RoPE key. In an MLA layer with a sliding window that row is packed into bytes, as
[fp8 latent | a float32 scale for each FP8_GROUP values | bfloat16 RoPE key].
"""

from collections.abc import Sequence

import numpy as np
import paddle

from engine.config import CacheLayout
from engine.config.cache import FLOAT_DTYPES, FP8_GROUP, FP8_MAX, FP8_PEAK_FLOOR, ITEM_BYTES, PACKED
from engine.program.backend import KVRows
from engine.program.step import Chunk
from engine.program.weights import FP8_VALUES

_FLOAT16_MAX = float(np.finfo(np.float16).max)


class PagedCache:
    """Keeps each page as a separate tensor, which is created when the page is first written.

    `packed_latent_dim` is the length of the latent if the layer's rows are packed into bytes, and otherwise None.
    """

    def __init__(
        self, layout: CacheLayout, layer: int, width: int, packed_latent_dim: int | None = None, kv_heads: int = 1
    ) -> None:
        self._kv_heads = kv_heads
        self._group = layout.layer_groups[layer]
        self._block_size = layout.block_size
        self._dtype = layout.layers[layer].dtype
        self._packed_latent_dim = packed_latent_dim
        self._pages: dict[int, paddle.Tensor] = {}
        if packed_latent_dim:
            packed_row = _pack_mla_rows(paddle.zeros([1, width]), packed_latent_dim)
            layout.check_row(layer, packed_row.shape[1], PACKED)
        else:
            layout.check_row(layer, width, None)

    def extend(self, chunk: Chunk, rows: paddle.Tensor, window: int | None) -> paddle.Tensor:
        """Stores a chunk's rows. Returns the stored rows, from the first that the chunk attends to up to its end."""
        block_size = self._block_size
        page_table = chunk.pages[self._group]
        encoded = self._encode(rows)
        for page_start in range(chunk.start // block_size * block_size, chunk.stop, block_size):
            page = page_table[page_start // block_size]
            new_rows = encoded[max(page_start - chunk.start, 0) : page_start + block_size - chunk.start]
            kept_rows = [self._pages[page][: chunk.start - page_start]] if page_start < chunk.start else []
            self._pages[page] = paddle.concat([*kept_rows, new_rows])

        first_position = max(chunk.start - window + 1, 0) if window else 0
        pages = page_table[first_position // block_size : (chunk.stop - 1) // block_size + 1]
        return self._decode(self._concatenate(pages)[first_position % block_size :])

    def read(self, pages: Sequence[int], tokens: int) -> KVRows:
        stored = self._concatenate(pages)[:tokens].numpy().view(np.uint8)
        return _swap_row_axes(stored, 2, self._kv_heads)

    def write(self, pages: Sequence[int], rows: KVRows) -> None:
        rows = _swap_row_axes(rows, self._kv_heads, 2)
        for index, page in enumerate(pages):
            stored = paddle.to_tensor(rows[index * self._block_size : (index + 1) * self._block_size])
            self._pages[page] = stored.view(self._dtype) if self._dtype in FLOAT_DTYPES else stored

    def _concatenate(self, pages: Sequence[int]) -> paddle.Tensor:
        return paddle.concat([self._pages[page] for page in pages])

    def _encode(self, rows: paddle.Tensor) -> paddle.Tensor:
        if self._packed_latent_dim:
            return _pack_mla_rows(rows, self._packed_latent_dim)
        if self._dtype == "fp8":
            return _to_fp8(rows)
        if self._dtype == "float16":
            rows = rows.clip(-_FLOAT16_MAX, _FLOAT16_MAX)
        return rows.astype(self._dtype)

    def _decode(self, rows: paddle.Tensor) -> paddle.Tensor:
        if self._packed_latent_dim:
            return _unpack_mla_rows(rows, self._packed_latent_dim)
        return _from_fp8(rows) if self._dtype == "fp8" else rows.astype("float32")


def _swap_row_axes(rows: KVRows, outer: int, inner: int) -> KVRows:
    """Reorders each row from [outer, inner, bytes] to [inner, outer, bytes].

    A page's row is [key or value, head, bytes], and a row of KVRows is [head, key or value, bytes]. With one KV head,
    as in MLA, the two are the same.
    """
    if 1 in (outer, inner):
        return rows
    return rows.reshape(len(rows), outer, inner, -1).swapaxes(1, 2).reshape(rows.shape)


def _to_fp8(values: paddle.Tensor) -> paddle.Tensor:
    """Returns the fp8 codes as uint8, because not every device can concatenate or slice fp8 tensors."""
    return values.clip(-FP8_MAX, FP8_MAX).astype("float8_e4m3fn").view("uint8")


def _from_fp8(codes: paddle.Tensor) -> paddle.Tensor:
    return paddle.gather(paddle.to_tensor(FP8_VALUES), codes.flatten().astype("int32")).reshape(codes.shape)


def _pack_mla_rows(rows: paddle.Tensor, latent_dim: int) -> paddle.Tensor:
    groups = rows[:, :latent_dim].reshape([len(rows), -1, FP8_GROUP])
    peaks = groups.abs().max(axis=2, keepdim=True).clip(min=FP8_PEAK_FLOOR)
    # The divisor is a tensor, because Paddle divides by a plain number by multiplying with its rounded inverse.
    scales = peaks / paddle.full_like(peaks, FP8_MAX)
    fields = [_to_fp8(groups / scales), scales, rows[:, latent_dim:].astype("bfloat16")]
    return paddle.concat([field.flatten(1).contiguous().view("uint8") for field in fields], axis=1)


def _unpack_mla_rows(rows: paddle.Tensor, latent_dim: int) -> paddle.Tensor:
    scale_bytes = latent_dim // FP8_GROUP * ITEM_BYTES["float32"]
    codes, scales, rope_key = paddle.split(rows, [latent_dim, scale_bytes, -1], axis=1)
    groups = _from_fp8(codes).reshape([len(rows), -1, FP8_GROUP]) * scales.contiguous().view("float32").unsqueeze(2)
    return paddle.concat([groups.flatten(1), rope_key.contiguous().view("bfloat16").astype("float32")], axis=1)

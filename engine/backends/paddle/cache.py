"""One layer's pages, and the encodings of their rows."""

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
    """Each page is a tensor of its own, made when it is first written.

    `packed_latent` is the length of the latent in an MLA window layer, whose rows are packed into bytes.
    """

    def __init__(
        self, layout: CacheLayout, layer: int, width: int, packed_latent: int | None = None, kv_heads: int = 1
    ) -> None:
        self._kv_heads = kv_heads
        self._group = layout.layer_groups[layer]
        self._block_size, self._dtype, self._latent = layout.block_size, layout.layers[layer].dtype, packed_latent
        self._pages: dict[int, paddle.Tensor] = {}
        if packed_latent:
            width = _pack(paddle.zeros([1, width]), packed_latent).shape[1]
        layout.check_row(layer, width, PACKED if packed_latent else None)

    def extend(self, chunk: Chunk, rows: paddle.Tensor, window: int | None) -> paddle.Tensor:
        """Stores a chunk's rows. Returns the stored rows, from the first that the chunk attends to up to its end."""
        size, table, encoded = self._block_size, chunk.pages[self._group], self._encode(rows)
        for page_start in range(chunk.start // size * size, chunk.stop, size):
            page = table[page_start // size]
            new_rows = encoded[max(page_start - chunk.start, 0) : page_start + size - chunk.start]
            kept_rows = [self._pages[page][: chunk.start - page_start]] if page_start < chunk.start else []
            self._pages[page] = paddle.concat([*kept_rows, new_rows])
        first_position = max(chunk.start - window + 1, 0) if window else 0
        pages = table[first_position // size : (chunk.stop - 1) // size + 1]
        return self._decode(paddle.concat([self._pages[page] for page in pages])[first_position % size :])

    def read(self, pages: Sequence[int], tokens: int) -> KVRows:
        stored = paddle.concat([self._pages[page] for page in pages])[:tokens].numpy().view(np.uint8)
        return _regroup(stored, 2, self._kv_heads)

    def write(self, pages: Sequence[int], rows: KVRows) -> None:
        size, rows = self._block_size, _regroup(rows, self._kv_heads, 2)
        for index, page in enumerate(pages):
            stored = paddle.to_tensor(rows[index * size : (index + 1) * size])
            self._pages[page] = stored.view(self._dtype) if self._dtype in FLOAT_DTYPES else stored

    def _encode(self, rows: paddle.Tensor) -> paddle.Tensor:
        if self._latent:
            return _pack(rows, self._latent)
        if self._dtype == "fp8":
            return _to_fp8(rows)
        return (rows.clip(-_FLOAT16_MAX, _FLOAT16_MAX) if self._dtype == "float16" else rows).astype(self._dtype)

    def _decode(self, rows: paddle.Tensor) -> paddle.Tensor:
        if self._latent:
            return _unpack(rows, self._latent)
        return _from_fp8(rows) if self._dtype == "fp8" else rows.astype("float32")


def _regroup(rows: KVRows, outer: int, inner: int) -> KVRows:
    """A page's row has all keys and then all values. With one head, or with MLA, that is the order of KVRows too."""
    if 1 in (outer, inner):
        return rows
    return rows.reshape(len(rows), outer, inner, -1).swapaxes(1, 2).reshape(rows.shape)


def _to_fp8(values: paddle.Tensor) -> paddle.Tensor:
    """As bytes, which every device can join and slice."""
    return values.clip(-FP8_MAX, FP8_MAX).astype("float8_e4m3fn").view("uint8")


def _from_fp8(codes: paddle.Tensor) -> paddle.Tensor:
    return paddle.gather(paddle.to_tensor(FP8_VALUES), codes.flatten().astype("int32")).reshape(codes.shape)


def _pack(rows: paddle.Tensor, latent: int) -> paddle.Tensor:
    groups = rows[:, :latent].reshape([len(rows), -1, FP8_GROUP])
    peaks = groups.abs().max(axis=2, keepdim=True).clip(min=FP8_PEAK_FLOOR)
    scales = peaks / paddle.full_like(peaks, FP8_MAX)  # by a number, Paddle would multiply by its rounded inverse
    fields = _to_fp8(groups / scales), scales, rows[:, latent:].astype("bfloat16")
    return paddle.concat([field.flatten(1).contiguous().view("uint8") for field in fields], axis=1)


def _unpack(rows: paddle.Tensor, latent: int) -> paddle.Tensor:
    codes, scales, rope = paddle.split(rows, [latent, latent // FP8_GROUP * ITEM_BYTES["float32"], -1], axis=1)
    groups = _from_fp8(codes).reshape([len(rows), -1, FP8_GROUP]) * scales.contiguous().view("float32").unsqueeze(2)
    return paddle.concat([groups.flatten(1), rope.contiguous().view("bfloat16").astype("float32")], axis=1)

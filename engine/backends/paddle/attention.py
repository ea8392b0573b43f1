"""RoPE, and causal attention over a paged cache, one sequence at a time."""

from collections.abc import Sequence

import numpy as np
import paddle

from engine.program.ops import Attention
from engine.program.step import Chunk
from engine.spec import CacheLayout


class PagedCache:
    """One layer's pages, each a tensor of its own that is made when it is first written."""

    def __init__(self, layout: CacheLayout, layer: int, pages: int) -> None:
        _, self._block_size, self._width = layout.shape(layer, pages)
        self._dtype = layout.layers[layer].dtype
        self._pages: dict[int, paddle.Tensor] = {}

    def extend(self, chunk: Chunk, rows: paddle.Tensor) -> paddle.Tensor:
        """Stores a chunk's rows, and returns those of the whole sequence so far, as stored."""
        size, rows = self._block_size, rows.reshape([-1, self._width]).astype(self._dtype)
        for first in range(chunk.start // size * size, chunk.stop, size):
            page, new = chunk.pages[first // size], rows[max(first - chunk.start, 0) : first + size - chunk.start]
            kept = [self._pages[page][: chunk.start - first]] if first < chunk.start else []
            self._pages[page] = paddle.concat([*kept, new])
        used = chunk.pages[: (chunk.stop - 1) // size + 1]
        return paddle.concat([self._pages[page] for page in used]).astype("float32")


def rotate(x: paddle.Tensor, angles: paddle.Tensor, interleaved: bool) -> paddle.Tensor:
    """x is [tokens, heads, head_dim]. Dimensions beyond the angles stay as they are."""
    width = angles.shape[1]
    cos, sin = paddle.split(angles.unsqueeze(1), 2, axis=2)
    turned = x[:, :, :width]
    a, b = (turned[:, :, 0::2], turned[:, :, 1::2]) if interleaved else paddle.split(turned, 2, axis=2)
    turned = paddle.stack([a * cos - b * sin, b * cos + a * sin], axis=3 if interleaved else 2).flatten(2)
    return turned if width == x.shape[2] else paddle.concat([turned, x[:, :, width:]], axis=2)


def attend(
    op: Attention, queries: paddle.Tensor, kv: paddle.Tensor, cache: PagedCache, chunks: Sequence[Chunk]
) -> paddle.Tensor:
    """queries is [tokens, heads, head_dim]; kv is [tokens, the key heads and then the value heads, head_dim]."""
    kv_map, outputs, row = paddle.to_tensor(op.kv_map), [], 0
    for chunk in chunks:
        rows = slice(row, row := row + chunk.stop - chunk.start)
        history = cache.extend(chunk, kv[rows]).reshape([chunk.stop, *kv.shape[1:]]).transpose([1, 0, 2])
        keys, values = (paddle.gather(half, kv_map) for half in paddle.split(history, 2))
        scores = paddle.matmul(queries[rows].transpose([1, 0, 2]), keys, transpose_y=True) * op.spec.head_dim**-0.5
        age = np.arange(chunk.start, chunk.stop)[:, None] - np.arange(chunk.stop)
        mask = np.where((age >= 0) & (age < (op.spec.window or chunk.stop)), np.float32(0), np.float32("-inf"))
        weights = paddle.nn.functional.softmax(scores + paddle.to_tensor(mask))
        outputs.append(paddle.matmul(weights, values).transpose([1, 0, 2]).flatten(1))
    return paddle.concat(outputs)

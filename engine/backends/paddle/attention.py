"""RoPE, and causal attention over a paged cache, one sequence at a time."""

from collections.abc import Iterator, Sequence

import numpy as np
import paddle

from engine.backends.paddle.cache import PagedCache
from engine.program.ops import Attention, MLAAttention
from engine.program.step import Chunk


def rotate(x: paddle.Tensor, rope_table: paddle.Tensor, interleaved: bool) -> paddle.Tensor:
    """x is [tokens, heads, head_dim]. Dimensions beyond the angles stay as they are."""
    width = rope_table.shape[1]
    cos, sin = paddle.split(rope_table.unsqueeze(1), 2, axis=2)
    turned = x[:, :, :width]
    a, b = (turned[:, :, 0::2], turned[:, :, 1::2]) if interleaved else paddle.split(turned, 2, axis=2)
    turned = paddle.stack([a * cos - b * sin, b * cos + a * sin], axis=3 if interleaved else 2).flatten(2)
    return turned if width == x.shape[2] else paddle.concat([turned, x[:, :, width:]], axis=2)


def attend(
    op: Attention, queries: paddle.Tensor, kv: paddle.Tensor, cache: PagedCache, chunks: Sequence[Chunk]
) -> paddle.Tensor:
    """queries is [tokens, heads, head_dim]; kv is [tokens, the key heads and then the value heads, head_dim]."""
    kv_map, outputs = paddle.to_tensor(op.kv_map), []
    for chunk, rows in _rows_of(chunks):
        history = cache.extend(chunk, kv[rows].flatten(1), op.spec.window)
        history = history.reshape([-1, *kv.shape[1:]]).transpose([1, 0, 2])
        keys, values = (paddle.gather(half, kv_map) for half in paddle.split(history, 2))
        outputs.append(_mix(queries[rows] * op.spec.scale, keys, values, chunk, op.spec.window))
    return paddle.concat(outputs)


def attend_latents(
    op: MLAAttention, queries: paddle.Tensor, new_rows: paddle.Tensor, cache: PagedCache, chunks: Sequence[Chunk]
) -> paddle.Tensor:
    """Every head takes a cached row as its key, and the row's latent as its value."""
    outputs = []
    for chunk, rows in _rows_of(chunks):
        history = cache.extend(chunk, new_rows[rows], op.spec.window)
        outputs.append(
            _mix(queries[rows] * op.spec.scale, history, history[:, : op.spec.kv_lora_rank], chunk, op.spec.window)
        )
    return paddle.concat(outputs)


def _rows_of(chunks: Sequence[Chunk]) -> Iterator[tuple[Chunk, slice]]:
    row = 0
    for chunk in chunks:
        yield chunk, slice(row, row := row + chunk.stop - chunk.start)


def _mix(
    queries: paddle.Tensor, keys: paddle.Tensor, values: paddle.Tensor, chunk: Chunk, window: int | None
) -> paddle.Tensor:
    scores = paddle.matmul(queries.transpose([1, 0, 2]), keys, transpose_y=True)
    age = np.arange(chunk.start, chunk.stop)[:, None] - np.arange(chunk.stop - scores.shape[-1], chunk.stop)
    mask = np.where((age >= 0) & (age < (window or chunk.stop)), np.float32(0), np.float32("-inf"))
    weights = paddle.nn.functional.softmax(scores + paddle.to_tensor(mask))
    return paddle.matmul(weights, values).transpose([1, 0, 2]).flatten(1)

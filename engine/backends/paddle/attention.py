"""RoPE, and attention over a paged KV cache. Sequences are computed one after another."""

from collections.abc import Iterator, Sequence

import numpy as np
import paddle

from engine.backends.paddle.kv_cache import PagedCache
from engine.program.ops import Attention, MLAAttention
from engine.program.step import Chunk


def apply_rope(x: paddle.Tensor, rope_table: paddle.Tensor, interleaved: bool) -> paddle.Tensor:
    """Rotates x, which is [tokens, heads, head_dim]. With partial RoPE, the last dimensions stay as they are."""
    rotary_dim = rope_table.shape[1]
    cos, sin = paddle.split(rope_table.unsqueeze(1), 2, axis=2)
    rotary = x[:, :, :rotary_dim]
    if interleaved:
        first, second = rotary[:, :, 0::2], rotary[:, :, 1::2]
    else:
        first, second = paddle.split(rotary, 2, axis=2)
    pairs = [first * cos - second * sin, second * cos + first * sin]
    rotated = paddle.stack(pairs, axis=3 if interleaved else 2).flatten(2)
    if rotary_dim == x.shape[2]:
        return rotated
    return paddle.concat([rotated, x[:, :, rotary_dim:]], axis=2)


def paged_attention(
    op: Attention,
    queries: paddle.Tensor,
    kv: paddle.Tensor,
    cache: PagedCache,
    chunks: Sequence[Chunk],
    sinks: paddle.Tensor | None,
) -> paddle.Tensor:
    """Appends `kv` to the cache and attends over it.

    `queries` is [tokens, heads, head_dim]. `kv` is [tokens, the key heads and then the value heads, head_dim].
    """
    kv_map = paddle.to_tensor(op.kv_map)
    outputs = []
    for chunk, rows in chunk_rows(chunks):
        context = cache.extend(chunk, kv[rows].flatten(1), op.spec.window)
        context = context.reshape([-1, *kv.shape[1:]]).transpose([1, 0, 2])
        key_heads, value_heads = paddle.split(context, 2)
        keys = paddle.gather(key_heads, kv_map)
        values = paddle.gather(value_heads, kv_map)
        outputs.append(
            _attend(queries[rows] * op.spec.scale, keys, values, chunk, op.spec.window, sinks, op.spec.causal)
        )
    return paddle.concat(outputs)


def paged_mla_attention(
    op: MLAAttention, queries: paddle.Tensor, new_rows: paddle.Tensor, cache: PagedCache, chunks: Sequence[Chunk]
) -> paddle.Tensor:
    """Appends `new_rows` to the cache and attends over it. A cached row is the key, and its latent is the value."""
    outputs = []
    for chunk, rows in chunk_rows(chunks):
        keys = cache.extend(chunk, new_rows[rows], op.spec.window)
        values = keys[:, : op.spec.kv_lora_rank]
        outputs.append(_attend(queries[rows] * op.spec.scale, keys, values, chunk, op.spec.window))
    return paddle.concat(outputs)


def chunk_rows(chunks: Sequence[Chunk]) -> Iterator[tuple[Chunk, slice]]:
    """Yields each chunk with its rows among the tokens of the batch."""
    first_row = 0
    for chunk in chunks:
        end_row = first_row + chunk.stop - chunk.start
        yield chunk, slice(first_row, end_row)
        first_row = end_row


def _attend(
    queries: paddle.Tensor,
    keys: paddle.Tensor,
    values: paddle.Tensor,
    chunk: Chunk,
    window: int | None,
    sinks: paddle.Tensor | None = None,
    causal: bool = True,
) -> paddle.Tensor:
    """Computes softmax(QK^T)V for one chunk. The last key belongs to the chunk's last token."""
    scores = paddle.matmul(queries.transpose([1, 0, 2]), keys, transpose_y=True)
    query_positions = np.arange(chunk.start, chunk.stop)
    key_positions = np.arange(chunk.stop - scores.shape[-1], chunk.stop)
    distance = query_positions[:, None] - key_positions
    visible = ((distance >= 0) | (not causal)) & (distance < (window or chunk.stop))
    mask = np.where(visible, np.float32(0), np.float32("-inf"))
    scores = scores + paddle.to_tensor(mask)
    if sinks is not None:
        scores = paddle.concat([scores, sinks.reshape([-1, 1, 1]).expand([-1, len(queries), 1])], axis=2)
    probabilities = paddle.nn.functional.softmax(scores)[:, :, : len(key_positions)]
    return paddle.matmul(probabilities, values).transpose([1, 0, 2]).flatten(1)

"""The embedding lookup, from a table in any of the weight formats that weights.py describes.

Layout: the table is this rank's N tokens by K columns, and `out` is [tokens, K].
Grid: (tokens, blocks of K). There is no loop.
"""

import triton
import triton.language as tl

from engine.backends.triton.kernels.dtypes import fp8_to_float16, packed_position


@triton.jit
def resolve_placeholders(tokens, sampled):
    """Replaces each placeholder ~i with the token that the previous step sampled for its request i."""
    return tl.where(tokens < 0, tl.load(sampled + ~tokens, tokens < 0, 0), tokens)


@triton.jit
def embedding(
    out,
    tokens,
    sampled,
    weights,
    scales,
    first_token,
    output_scale,
    N: tl.constexpr,
    K: tl.constexpr,
    ROW_STRIDE: tl.constexpr,
    FORMAT: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    PACK_BLOCK: tl.constexpr,
    SLICES: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Looks up part of one token's row. A token that belongs to another rank's shard gives zeros."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    index = resolve_placeholders(tl.load(tokens + row), sampled).to(tl.int64) - first_token
    mask = (columns < K) & (index >= 0) & (index < N)
    if scales is not None:
        words, shifts = packed_position(columns, PACK_BLOCK, SLICES)
        codes = (tl.load(weights + index * ROW_STRIDE + words, mask, 0) >> shifts).to(tl.int8)
        if FORMAT == "wint4":
            codes = (codes & 15) - 8
        x = (fp8_to_float16(codes, False) if FORMAT == "fp8" else codes).to(tl.float32)
        x *= tl.load(scales + columns // GROUP_SIZE * N + index, mask, 0)
    else:
        x = tl.load(weights + index * ROW_STRIDE + columns, mask, 0).to(tl.float32)
    tl.store(out + row * K + columns, x * output_scale, columns < K)

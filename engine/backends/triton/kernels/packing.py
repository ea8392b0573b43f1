"""Turns a checkpoint's rows into one of the formats that weights.py describes."""

import triton
import triton.language as tl

from engine.backends.triton.kernels.numbers import bits_of


@triton.jit
def _nearest(x, least, most):
    return tl.minimum(tl.maximum(tl.floor(x + 0.5), least), most)


@triton.jit
def _eight_bits(x):
    scale = tl.div_rn(tl.max(tl.abs(x), 1), 127.0)
    return _nearest(tl.div_rn(x, tl.where(scale == 0, 1.0, scale)[:, None]), -127.0, 127.0).to(tl.int32) & 255, scale


@triton.jit
def _four_bits(x):
    """Of six ways to put each row's extreme near -8, the one with the least squared error. Gives codes and scales."""
    low, high = tl.min(x, 1), tl.max(x, 1)
    extreme = tl.where(high > -low, high, low)
    unit = x / tl.where(extreme == 0, 1.0, extreme)[:, None]
    best, merit, scale = tl.zeros_like(x), tl.zeros_like(low), tl.zeros_like(low)
    for way in range(6):
        codes = _nearest(unit * (-7.0 - 0.4 * way), -8.0, 7.0)
        agreement, size = tl.sum(codes * unit, 1), tl.maximum(tl.sum(codes * codes, 1), 1.0)
        better = agreement * agreement / size > merit
        best = tl.where(better[:, None], codes, best)
        merit = tl.where(better, agreement * agreement / size, merit)
        scale = tl.where(better, agreement / size * extreme, scale)
    return (best + 8).to(tl.int32), scale


@triton.jit
def pack(
    weights,
    scales,
    source,
    matrix,
    first,
    spacing,
    count,
    n,
    k,
    stride,
    FORMAT: tl.constexpr,
    RUN: tl.constexpr,
    PIECES: tl.constexpr,
    BLOCK_N: tl.constexpr,
):
    """Row i of `source`, which is [count, k], becomes row first + i * spacing of one of a bank's matrices of n rows."""
    rows, step = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N), tl.program_id(1)
    targets, live = first + rows * spacing, rows < count
    source += rows.to(tl.int64)[:, None] * k
    weights += (matrix.to(tl.int64) * n + targets)[:, None] * stride
    columns = step * RUN + tl.arange(0, RUN)[None, :]
    x = tl.load(source + columns, live[:, None] & (columns < k), 0)
    if PIECES == 0:
        tl.store(weights + columns, x.to(tl.float32), live[:, None] & (columns < k))
    else:
        GROUPS: tl.constexpr = PIECES // 2
        if FORMAT == "fp8":
            codes = x.to(tl.int32)
        else:
            groups = tl.reshape(x.to(tl.float32), (BLOCK_N * GROUPS, RUN // GROUPS))
            codes, scale = _four_bits(groups) if FORMAT == "wint4" else _eight_bits(groups)
            at = (matrix.to(tl.int64) * tl.num_programs(1) + step) * GROUPS + tl.arange(0, GROUPS)[None, :]
            tl.store(scales + at * n + targets[:, None], tl.reshape(scale, (BLOCK_N, GROUPS)), live[:, None])
        WORDS: tl.constexpr = RUN // PIECES // 2
        shifted = tl.reshape(codes, (BLOCK_N, RUN)) << bits_of(columns, RUN, PIECES)[1]
        words = tl.sum(tl.sum(tl.reshape(shifted, (BLOCK_N, PIECES, WORDS, 2)), 3), 1)
        tl.store(weights + step * WORDS + tl.arange(0, WORDS)[None, :], words, live[:, None])

"""Converts or quantises a checkpoint's rows at load time, into one of the formats that weights.py describes.

Layout: `source` is [num_rows, k] in the checkpoint's dtype. `weights` and `scales` are those of a whole MatrixGroup.
Grid: (blocks of BLOCK_N rows, blocks of PACK_BLOCK columns). The only loop is wint4's search for a scale.
"""

import triton
import triton.language as tl

from engine.backends.triton.kernels.dtypes import packed_position


@triton.jit
def _round_and_clamp(x, low, high):
    return tl.minimum(tl.maximum(tl.floor(x + 0.5), low), high)


@triton.jit
def _quantize_int8(x):
    """Returns the codes and the scale of each group (a row of x), by symmetric round-to-nearest."""
    scale = tl.div_rn(tl.max(tl.abs(x), 1), 127.0)
    scaled = tl.div_rn(x, tl.where(scale == 0, 1.0, scale)[:, None])
    return _round_and_clamp(scaled, -127.0, 127.0).to(tl.int32) & 255, scale


@triton.jit
def _quantize_int4(x):
    """Returns the codes and the scale of each group (a row of x).

    Six candidates map the group's largest magnitude to -7.0, -7.4, ... -9.0 before rounding. Each gets its
    least-squares scale, and the candidate with the smallest squared error wins.
    """
    low = tl.min(x, 1)
    high = tl.max(x, 1)
    extreme = tl.where(high > -low, high, low)
    unit = x / tl.where(extreme == 0, 1.0, extreme)[:, None]
    best_codes = tl.zeros_like(x)
    best_fit = tl.zeros_like(low)
    best_scale = tl.zeros_like(low)
    for candidate in range(6):
        codes = _round_and_clamp(unit * (-7.0 - 0.4 * candidate), -8.0, 7.0)
        correlation = tl.sum(codes * unit, 1)
        squared_norm = tl.maximum(tl.sum(codes * codes, 1), 1.0)
        fit = correlation * correlation / squared_norm  # the squared error is sum(unit**2) - fit
        is_better = fit > best_fit
        best_codes = tl.where(is_better[:, None], codes, best_codes)
        best_fit = tl.where(is_better, fit, best_fit)
        best_scale = tl.where(is_better, correlation / squared_norm * extreme, best_scale)
    return (best_codes + 8).to(tl.int32), best_scale


@triton.jit
def pack_weights(
    weights,
    scales,
    source,
    matrix,
    first_row,
    row_step,
    num_rows,
    n,
    k,
    row_stride,
    FORMAT: tl.constexpr,
    PACK_BLOCK: tl.constexpr,
    SLICES: tl.constexpr,
    BLOCK_N: tl.constexpr,
):
    """Stores row i of `source` as row first_row + i * row_step of the group's matrix number `matrix`."""
    rows = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    block = tl.program_id(1)
    target_rows = first_row + rows * row_step
    row_mask = rows < num_rows
    source += rows.to(tl.int64)[:, None] * k
    weights += (matrix.to(tl.int64) * n + target_rows)[:, None] * row_stride
    columns = block * PACK_BLOCK + tl.arange(0, PACK_BLOCK)[None, :]
    x = tl.load(source + columns, row_mask[:, None] & (columns < k), 0)
    if SLICES == 0:  # a float format
        tl.store(weights + columns, x.to(tl.float32), row_mask[:, None] & (columns < k))
    else:
        GROUPS: tl.constexpr = SLICES // 2
        if FORMAT == "fp8":  # the source holds the codes, and the host uploads the checkpoint's scales
            codes = x.to(tl.int32)
        else:
            grouped = tl.reshape(x.to(tl.float32), (BLOCK_N * GROUPS, PACK_BLOCK // GROUPS))
            codes, scale = _quantize_int4(grouped) if FORMAT == "wint4" else _quantize_int8(grouped)
            groups = (matrix.to(tl.int64) * tl.num_programs(1) + block) * GROUPS + tl.arange(0, GROUPS)[None, :]
            scale_ptrs = scales + groups * n + target_rows[:, None]
            tl.store(scale_ptrs, tl.reshape(scale, (BLOCK_N, GROUPS)), row_mask[:, None])
        WORDS: tl.constexpr = PACK_BLOCK // SLICES // 2
        shifted = tl.reshape(codes, (BLOCK_N, PACK_BLOCK)) << packed_position(columns, PACK_BLOCK, SLICES)[1]
        # The codes of one word occupy different bits, so their sum is their bitwise or.
        words = tl.sum(tl.sum(tl.reshape(shifted, (BLOCK_N, SLICES, WORDS, 2)), 3), 1)
        tl.store(weights + block * WORDS + tl.arange(0, WORDS)[None, :], words, row_mask[:, None])

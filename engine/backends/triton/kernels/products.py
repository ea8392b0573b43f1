"""Products with weights in every format: one matrix, each head's, or each expert's. weights.py has the formats."""

import triton
import triton.language as tl

from engine.backends.triton.kernels.numbers import dot, sigmoid, unpack
from engine.backends.triton.kernels.rows import rms_factor


@triton.jit
def _conclude(out, y, bias, residual, starts, live, first, N: tl.constexpr, GATED: tl.constexpr):
    """y is [rows, columns from `first`] of a product. Stores it, after bias, gate and residual, and returns that."""
    columns = first + tl.arange(0, y.shape[1])
    if bias is not None:
        y += tl.load(bias + columns, columns < N, 0)[None, :]
    inside = columns < N
    if GATED:
        gate, up = tl.split(tl.reshape(y, (y.shape[0], y.shape[1] // 2, 2)))
        y = gate * sigmoid(gate) * up
        columns = first // 2 + tl.arange(0, y.shape[1])
        inside = columns < N // 2
    at, mask = starts[:, None] + columns[None, :], live[:, None] & inside[None, :]
    if residual is not None:
        y += tl.load(residual + at, mask, 0).to(tl.float32)
    y = y.to(out.dtype.element_ty)
    tl.store(out + at, y, mask)
    return y


@triton.jit
def _inputs(rows, live, first, K: tl.constexpr, BLOCK: tl.constexpr, WHOLE: tl.constexpr):
    """[columns, tokens]."""
    columns = first + tl.arange(0, BLOCK)
    mask = live[:, None]
    if not WHOLE:
        mask &= columns[None, :] < K
    return tl.trans(tl.load(rows[:, None] + columns[None, :], mask, 0))


@triton.jit
def multiply(
    out,
    x,
    weights,
    scales,
    bias,
    residual,
    members,
    counts,
    rows,
    N: tl.constexpr,
    K: tl.constexpr,
    STRIDE: tl.constexpr,
    FORMAT: tl.constexpr,
    GROUP: tl.constexpr,
    PIECES: tl.constexpr,
    GATED: tl.constexpr,
    X_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    SPLITS: tl.constexpr,
    EXPERTS: tl.constexpr,
    SHARED_BY: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    STAGES: tl.constexpr,
):
    """out is [rows, HEADS or SPLITS, N]. The grid is tiles of tokens, tiles of N, and heads or stretches of K.

    With experts, out has a row for each choice, SHARED_BY choices read one row of x, and `members` has `rows` places
    for each expert. The weights are the left operand: a few tokens then waste no tensor-core rows, and sm_90 takes
    dequantised weights straight from registers.
    """
    tile, part = tl.program_id(0), tl.program_id(2)
    if members is not None:
        experts = tl.arange(0, triton.next_power_of_2(EXPERTS))
        sizes = tl.load(counts + experts, experts < EXPERTS, 0)
        tiles = (sizes + BLOCK_M - 1) // BLOCK_M
        earlier = tl.cumsum(tiles, 0) <= tile
        matrix = tl.sum(earlier.to(tl.int32), 0).to(tl.int64)
        if matrix >= EXPERTS:
            return
        places = (tile - tl.sum(tl.where(earlier, tiles, 0), 0)) * BLOCK_M + tl.arange(0, BLOCK_M)
        live = places < tl.load(counts + matrix)
        tokens = tl.load(members + matrix * rows + places, live, 0).to(tl.int64)
    else:
        matrix = (part // SPLITS).to(tl.int64)
        tokens = tile.to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
        live = tokens < rows
        x += matrix * (X_STRIDE // HEADS)
    x_rows = x + tokens // SHARED_BY * X_STRIDE

    first = tl.program_id(1) * BLOCK_N
    outputs = first + tl.arange(0, BLOCK_N)
    if N % BLOCK_N != 0:
        outputs = tl.minimum(outputs, N - 1)
    own = weights + (matrix * N + outputs)[:, None] * STRIDE
    STEPS: tl.constexpr = (K + BLOCK_K - 1) // BLOCK_K
    WHOLE: tl.constexpr = K % BLOCK_K == 0
    if scales is not None:
        scales += matrix * (STEPS * BLOCK_K // GROUP * N) + outputs

    total = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    split = part % SPLITS
    for step in tl.range(split * STEPS // SPLITS, (split + 1) * STEPS // SPLITS, num_stages=STAGES):
        if scales is not None:
            PIECE: tl.constexpr = BLOCK_K // PIECES
            words = tl.load(own + (step * (PIECE // 2) + tl.arange(0, PIECE // 2))[None, :])
            for group in tl.static_range(BLOCK_K // GROUP):
                scale = tl.load(scales + (step * (BLOCK_K // GROUP) + group) * N)[:, None]
                product = tl.zeros_like(total)
                for piece in tl.static_range(2 * group, 2 * group + 2):
                    inputs = _inputs(x_rows, live, step * BLOCK_K + piece * PIECE, K, PIECE, WHOLE)
                    product = dot(unpack(words, piece, FORMAT, inputs.dtype), inputs, product)
                total += product * scale
        else:
            columns = step * BLOCK_K + tl.arange(0, BLOCK_K)
            values = tl.load(own + columns[None, :], (columns < K)[None, :] | WHOLE, 0)
            total = dot(values, _inputs(x_rows, live, step * BLOCK_K, K, BLOCK_K, WHOLE).to(values.dtype), total)

    WIDTH: tl.constexpr = N // 2 if GATED else N
    starts = (tokens * (HEADS * SPLITS) + part) * WIDTH
    _conclude(out, tl.trans(total), bias, residual, starts, live, first, N, GATED)


@triton.jit
def finish(
    out,
    terms,
    routes,
    bias,
    residual,
    normed,
    gain,
    eps,
    first_expert,
    experts,
    N: tl.constexpr,
    TERMS: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Sums `terms`, which is [rows, TERMS, N]: stretches of K, or by `routes` the outputs of the experts held here.

    Then bias, gate and residual; and with `normed`, for which a program has a whole row, the next op's RMSNorm.
    """
    row, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK
    columns = (first + tl.arange(0, BLOCK))[None, :]
    y = tl.zeros((1, BLOCK), tl.float32)
    for term in tl.static_range(TERMS):
        at = terms + (row * TERMS + term) * N + columns
        if routes is not None:
            expert = tl.load(routes + row * 2 * TERMS + term).to(tl.int32) - first_expert
            weight = tl.load(routes + (row * 2 + 1) * TERMS + term)
            y += weight * tl.load(at, (columns < N) & (expert >= 0) & (expert < experts), 0).to(tl.float32)
        else:
            y += tl.load(at, columns < N, 0).to(tl.float32)
    WIDTH: tl.constexpr = N // 2 if GATED else N
    starts = tl.zeros((1,), tl.int64) + row * WIDTH
    stored = _conclude(out, y, bias, residual, starts, starts >= 0, first, N, GATED).to(tl.float32)
    if normed is not None:
        gains = tl.load(gain + columns, columns < N, 0)
        tl.store(normed + row * N + columns, stored * rms_factor(stored, eps, N) * gains, columns < N)

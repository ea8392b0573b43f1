"""y = x @ weights^T for every weight format: as a plain GEMM, batched over heads, or as a grouped GEMM over experts.

Layout: weights are [matrices, N, K], packed as weights.py describes. A row of `x` has X_STRIDE elements.

| Use          | Grid of `matmul`                        | `out`                                      |
| plain        | (tiles of tokens, tiles of N, 1)        | [tokens, N]                                |
| split-K      | (tiles of tokens, tiles of N, SPLIT_K)  | [tokens, SPLIT_K, N], for `sum_partials`   |
| batched      | (tiles of tokens, tiles of N, heads)    | [tokens, heads, N]                         |
| grouped GEMM | (all experts' tiles, tiles of N, 1)     | [tokens, top-k, N], for `sum_partials`     |

A program loops over K in steps of BLOCK_K, and dequantises the weights in registers. It ends with the epilogue: bias,
SwiGLU (which halves N) and residual. It accumulates y^T, with the weights as the left operand. That way a few tokens
waste no tensor-core rows, and sm_90 can take the dequantised weights straight from registers.

`sum_partials` has the grid (tokens, blocks of N), and an unrolled loop over a token's partial results.
"""

import triton
import triton.language as tl

from engine.backends.triton.kernels.dtypes import dot, sigmoid, unpack_slice
from engine.backends.triton.kernels.rms_norm import inverse_rms


@triton.jit
def _epilogue(out, y, bias, residual, row_offsets, row_mask, first_column, N: tl.constexpr, GATED: tl.constexpr):
    """Applies bias, SwiGLU and residual to a [rows, columns] tile of results. Stores the tile, and returns it."""
    columns = first_column + tl.arange(0, y.shape[1])
    if bias is not None:
        y += tl.load(bias + columns, columns < N, 0)[None, :]
    column_mask = columns < N
    if GATED:  # gate and up columns alternate
        gate, up = tl.split(tl.reshape(y, (y.shape[0], y.shape[1] // 2, 2)))
        y = gate * sigmoid(gate) * up
        columns = first_column // 2 + tl.arange(0, y.shape[1])
        column_mask = columns < N // 2
    offsets = row_offsets[:, None] + columns[None, :]
    mask = row_mask[:, None] & column_mask[None, :]
    if residual is not None:
        y += tl.load(residual + offsets, mask, 0).to(tl.float32)
    y = y.to(out.dtype.element_ty)
    tl.store(out + offsets, y, mask)
    return y


@triton.jit
def _load_x_transposed(row_ptrs, row_mask, first_column, K: tl.constexpr, BLOCK: tl.constexpr, EVEN_K: tl.constexpr):
    """Loads BLOCK columns of the activations, as [columns, tokens]."""
    columns = first_column + tl.arange(0, BLOCK)
    mask = row_mask[:, None]
    if not EVEN_K:
        mask &= columns[None, :] < K
    return tl.trans(tl.load(row_ptrs[:, None] + columns[None, :], mask, 0))


@triton.jit
def matmul(
    out,
    x,
    weights,
    scales,
    bias,
    residual,
    expert_assignments,
    expert_counts,
    num_tokens,
    N: tl.constexpr,
    K: tl.constexpr,
    ROW_STRIDE: tl.constexpr,
    FORMAT: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    SLICES: tl.constexpr,
    GATED: tl.constexpr,
    X_STRIDE: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    SPLIT_K: tl.constexpr,
    NUM_EXPERTS: tl.constexpr,
    OUT_ROWS_PER_X_ROW: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    NUM_STAGES: tl.constexpr,
):
    """Computes one tile of BLOCK_M rows by BLOCK_N outputs.

    In a grouped GEMM, `expert_assignments` and `expert_counts` come from moe.py, and `out` has a row for each
    assignment. OUT_ROWS_PER_X_ROW is top-k if `x` has a row for each token, and 1 if it has one for each assignment.
    """
    tile = tl.program_id(0)
    head_or_split = tl.program_id(2)
    if expert_assignments is not None:
        # The experts' tiles are numbered one after another. Find the expert that this tile belongs to.
        experts = tl.arange(0, triton.next_power_of_2(NUM_EXPERTS))
        counts = tl.load(expert_counts + experts, experts < NUM_EXPERTS, 0)
        tiles_per_expert = (counts + BLOCK_M - 1) // BLOCK_M
        is_earlier = tl.cumsum(tiles_per_expert, 0) <= tile
        matrix = tl.sum(is_earlier.to(tl.int32), 0).to(tl.int64)
        if matrix >= NUM_EXPERTS:  # the grid is sized for the worst case, and this tile is unused
            return
        tile_in_expert = tile - tl.sum(tl.where(is_earlier, tiles_per_expert, 0), 0)
        indices = tile_in_expert * BLOCK_M + tl.arange(0, BLOCK_M)
        row_mask = indices < tl.load(expert_counts + matrix)
        rows = tl.load(expert_assignments + matrix * num_tokens + indices, row_mask, 0).to(tl.int64)
    else:
        matrix = (head_or_split // SPLIT_K).to(tl.int64)
        rows = tile.to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
        row_mask = rows < num_tokens
        x += matrix * (X_STRIDE // NUM_HEADS)
    x_ptrs = x + rows // OUT_ROWS_PER_X_ROW * X_STRIDE

    first_output = tl.program_id(1) * BLOCK_N
    outputs = first_output + tl.arange(0, BLOCK_N)
    if N % BLOCK_N != 0:  # repeat the last row of the weights, so that their loads need no mask
        outputs = tl.minimum(outputs, N - 1)
    weight_ptrs = weights + (matrix * N + outputs)[:, None] * ROW_STRIDE
    K_STEPS: tl.constexpr = (K + BLOCK_K - 1) // BLOCK_K
    EVEN_K: tl.constexpr = K % BLOCK_K == 0
    if scales is not None:
        scales += matrix * (K_STEPS * BLOCK_K // GROUP_SIZE * N) + outputs

    acc = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    split = head_or_split % SPLIT_K
    for step in tl.range(split * K_STEPS // SPLIT_K, (split + 1) * K_STEPS // SPLIT_K, num_stages=NUM_STAGES):
        if scales is not None:
            # BLOCK_K is one packed block. Each two of its slices share a scale, which is applied after their dots.
            SLICE_WIDTH: tl.constexpr = BLOCK_K // SLICES
            words = tl.load(weight_ptrs + (step * (SLICE_WIDTH // 2) + tl.arange(0, SLICE_WIDTH // 2))[None, :])
            for group in tl.static_range(BLOCK_K // GROUP_SIZE):
                scale = tl.load(scales + (step * (BLOCK_K // GROUP_SIZE) + group) * N)[:, None]
                unscaled = tl.zeros_like(acc)
                for slice_index in tl.static_range(2 * group, 2 * group + 2):
                    first_column = step * BLOCK_K + slice_index * SLICE_WIDTH
                    x_tile = _load_x_transposed(x_ptrs, row_mask, first_column, K, SLICE_WIDTH, EVEN_K)
                    unscaled = dot(unpack_slice(words, slice_index, FORMAT, x_tile.dtype), x_tile, unscaled)
                acc += unscaled * scale
        else:
            columns = step * BLOCK_K + tl.arange(0, BLOCK_K)
            weight_tile = tl.load(weight_ptrs + columns[None, :], (columns < K)[None, :] | EVEN_K, 0)
            x_tile = _load_x_transposed(x_ptrs, row_mask, step * BLOCK_K, K, BLOCK_K, EVEN_K)
            acc = dot(weight_tile, x_tile.to(weight_tile.dtype), acc)

    OUT_WIDTH: tl.constexpr = N // 2 if GATED else N
    row_offsets = (rows * (NUM_HEADS * SPLIT_K) + head_or_split) * OUT_WIDTH
    _epilogue(out, tl.trans(acc), bias, residual, row_offsets, row_mask, first_output, N, GATED)


@triton.jit
def sum_partials(
    out,
    partials,
    routes,
    bias,
    residual,
    norm_out,
    norm_weight,
    norm_eps,
    first_expert,
    num_local_experts,
    N: tl.constexpr,
    NUM_PARTIALS: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Sums `partials`, which is [tokens, NUM_PARTIALS, N], and applies the epilogue.

    The partials are the results of split-K or cuBLAS. With `routes`, they are the outputs of a token's experts, and
    those of this rank's experts are summed with their routing weights. With `norm_out`, BLOCK must cover a whole row,
    and the kernel also writes the next op's RMSNorm of the result.
    """
    row = tl.program_id(0).to(tl.int64)
    first_column = tl.program_id(1) * BLOCK
    columns = (first_column + tl.arange(0, BLOCK))[None, :]
    y = tl.zeros((1, BLOCK), tl.float32)
    for index in tl.static_range(NUM_PARTIALS):
        partial_ptrs = partials + (row * NUM_PARTIALS + index) * N + columns
        if routes is not None:
            expert = tl.load(routes + row * 2 * NUM_PARTIALS + index).to(tl.int32) - first_expert
            routing_weight = tl.load(routes + (row * 2 + 1) * NUM_PARTIALS + index)
            mask = (columns < N) & (expert >= 0) & (expert < num_local_experts)
            y += routing_weight * tl.load(partial_ptrs, mask, 0).to(tl.float32)
        else:
            y += tl.load(partial_ptrs, columns < N, 0).to(tl.float32)
    OUT_WIDTH: tl.constexpr = N // 2 if GATED else N
    row_offsets = tl.zeros((1,), tl.int64) + row * OUT_WIDTH
    result = _epilogue(out, y, bias, residual, row_offsets, row_offsets >= 0, first_column, N, GATED).to(tl.float32)
    if norm_out is not None:
        norm_weights = tl.load(norm_weight + columns, columns < N, 0)
        tl.store(norm_out + row * N + columns, result * inverse_rms(result, norm_eps, N) * norm_weights, columns < N)

"""Flash attention over the paged KV cache, with split-KV, for grouped-query attention and for MLA.

Layout: queries and output are [tokens, NUM_HEADS, HEAD_DIM]. reshape_and_cache.py describes the cache, and split_kv.py
the work items and merge items that the host prepares for each step. For MLA, HEAD_DIM is the width of the latent.

`paged_attention` has a flat grid of work items x KV heads x tiles of query heads. The programs of one work item are
neighbours, because they read the same pages. A program's BLOCK_M rows are the item's tokens times TILE_HEADS query
heads of one KV head, so it reads each cached row once for all of them:

    for each block of BLOCK_N positions in this item's split of the context:
        look up the pages, and load keys and values
        scores = Q K^T, masked only if the block touches the causal diagonal or the start of the window
        update the online softmax (running maximum and sum) and the accumulator
    if the context has one split, store the output; otherwise store a partial output and its log-sum-exp

`merge_attn_states` has the grid (merge items, heads, blocks of HEAD_DIM), and loops over one token's splits.
"""

import triton
import triton.language as tl

from engine.backends.triton import split_kv
from engine.backends.triton.kernels.dtypes import dot, fp8_to_float16, saturating_cast, sigmoid
from engine.backends.triton.kernels.reshape_and_cache import FP8_GROUP

WORK_ITEM_WORDS = tl.constexpr(split_kv.WORK_ITEM_WORDS)
MERGE_ITEM_WORDS = tl.constexpr(split_kv.MERGE_ITEM_WORDS)
INITIAL_MAX = tl.constexpr(-1e30)  # finite, so that a row whose scores are all masked does not turn into NaN
NEG_INF = tl.constexpr(float("-inf"))


@triton.jit
def _load_rows(row_ptrs, row_mask, WIDTH: tl.constexpr):
    """Loads [rows, WIDTH], padded with zeros to a width that tl.dot accepts."""
    BLOCK: tl.constexpr = max(triton.next_power_of_2(WIDTH), 16)
    dims = tl.arange(0, BLOCK)[None, :]
    return tl.load(row_ptrs[:, None] + dims, row_mask[:, None] & ((dims < WIDTH) | (WIDTH == BLOCK)), 0)


@triton.jit
def _load_kv(row_ptrs, row_mask, WIDTH: tl.constexpr, DTYPE: tl.constexpr, HAS_FP8: tl.constexpr):
    """Loads cached rows, and converts them to DTYPE."""
    rows = _load_rows(row_ptrs, row_mask, WIDTH)
    if rows.dtype == tl.uint8:
        rows = fp8_to_float16(rows, HAS_FP8)
    return rows.to(DTYPE)


@triton.jit
def _load_packed_latents(row_ptrs, row_mask, DIM: tl.constexpr, DTYPE: tl.constexpr, HAS_FP8: tl.constexpr):
    """Loads and dequantises the latents of packed MLA rows."""
    GROUPS: tl.constexpr = triton.next_power_of_2(DIM // FP8_GROUP)
    groups = tl.arange(0, GROUPS)[None, :]
    scale_ptrs = (row_ptrs + DIM).to(tl.pointer_type(tl.float32))[:, None] + groups
    scales = tl.load(scale_ptrs, row_mask[:, None] & (groups < DIM // FP8_GROUP), 0)
    codes = tl.reshape(_load_rows(row_ptrs, row_mask, DIM), (row_ptrs.shape[0], GROUPS, FP8_GROUP))
    latents = (fp8_to_float16(codes, HAS_FP8).to(tl.float32) * scales[:, :, None]).to(DTYPE)
    return tl.reshape(latents, (row_ptrs.shape[0], GROUPS * FP8_GROUP))


@triton.jit
def paged_attention(
    out,
    partial_out,
    partial_lse,
    queries,
    rope_queries,
    gates,
    cache,
    work_items,
    page_tables,
    first_query_heads,
    scale_log2,
    window,
    NUM_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    ROPE_DIM: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    GATE_STRIDE: tl.constexpr,
    PACKED: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    CACHE_GROUP: tl.constexpr,
    NUM_CACHE_GROUPS: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    TILES_PER_KV_HEAD: tl.constexpr,
    PROGRAMS_PER_ITEM: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    HAS_FP8: tl.constexpr,
):
    """Attends from one tile of queries to one split of their context.

    `rope_queries` is given for MLA only, where a cached latent is both key and value. KV head h serves the query heads
    from first_query_heads[h] up to first_query_heads[h + 1]. `scale_log2` is the softmax scale times log2(e).
    """
    item = work_items + tl.program_id(0) // PROGRAMS_PER_ITEM * WORK_ITEM_WORDS
    program = tl.program_id(0) % PROGRAMS_PER_ITEM
    num_tokens = tl.load(item)
    first_row = tl.load(item + 1)
    first_position = tl.load(item + 2)
    page_table_start = tl.load(item + 3)
    split = tl.load(item + 4)
    num_splits = tl.load(item + 5)
    first_partial = tl.load(item + 6)
    if num_tokens == 0:  # the grid is sized for the worst case, and this item is unused
        return

    kv_head = program // TILES_PER_KV_HEAD
    tile_rows = tl.arange(0, BLOCK_M)
    tokens = tile_rows // TILE_HEADS
    heads = tl.load(first_query_heads + kv_head) + program % TILES_PER_KV_HEAD * TILE_HEADS + tile_rows % TILE_HEADS
    q_mask = (tokens < num_tokens) & (heads < tl.load(first_query_heads + kv_head + 1))
    rows = (first_row + tokens).to(tl.int64)
    q = _load_rows(queries + (rows * NUM_HEADS + heads) * HEAD_DIM, q_mask, HEAD_DIM)
    if rope_queries is not None:
        q_rope = _load_rows(rope_queries + (rows * NUM_HEADS + heads) * ROPE_DIM, q_mask, ROPE_DIM)
        if q.dtype != q_rope.dtype:
            q = saturating_cast(q.to(tl.float32), q_rope.dtype)
    else:
        cache += kv_head * (2 * HEAD_DIM)

    kv_start = 0
    kv_end = first_position + num_tokens
    if window is not None:
        kv_start = tl.maximum(first_position - window + 1, 0) // BLOCK_N * BLOCK_N
    num_blocks = (kv_end - kv_start + BLOCK_N - 1) // BLOCK_N
    row_max = tl.full((BLOCK_M,), INITIAL_MAX, tl.float32)
    row_sum = tl.zeros((BLOCK_M,), tl.float32)
    acc = tl.zeros(q.shape, tl.float32)
    for block in range(num_blocks * split // num_splits, num_blocks * (split + 1) // num_splits):
        block_start = kv_start + block * BLOCK_N
        kv_positions = block_start + tl.arange(0, BLOCK_N)
        kv_mask = kv_positions < kv_end
        if window is not None:  # the pages before the window may have been freed
            kv_mask &= kv_positions > first_position - window
        page_ptrs = page_tables + (page_table_start + kv_positions // PAGE_SIZE) * NUM_CACHE_GROUPS + CACHE_GROUP
        slots = tl.load(page_ptrs, kv_mask, 0).to(tl.int64) * PAGE_SIZE + kv_positions % PAGE_SIZE
        kv_ptrs = cache + slots * SLOT_STRIDE
        if PACKED:
            keys = _load_packed_latents(kv_ptrs, kv_mask, HEAD_DIM, q.dtype, HAS_FP8)
            rope_key_ptrs = (kv_ptrs + (SLOT_STRIDE - 2 * ROPE_DIM)).to(tl.pointer_type(tl.bfloat16))
        else:
            keys = _load_kv(kv_ptrs, kv_mask, HEAD_DIM, q.dtype, HAS_FP8)
            rope_key_ptrs = kv_ptrs + HEAD_DIM
        scores = dot(q, tl.trans(keys), tl.zeros((BLOCK_M, BLOCK_N), tl.float32))
        if rope_queries is not None:
            rope_keys = _load_kv(rope_key_ptrs, kv_mask, ROPE_DIM, q.dtype, HAS_FP8)
            scores = dot(q_rope, tl.trans(rope_keys), scores)
            values = keys
        else:
            values = _load_kv(kv_ptrs + HEAD_DIM, kv_mask, HEAD_DIM, q.dtype, HAS_FP8)

        needs_mask = block_start + BLOCK_N > first_position + 1
        if window is not None:
            needs_mask |= block_start < kv_end - window
        if needs_mask:
            distance = (first_position + tokens)[:, None] - kv_positions[None, :]
            visible = distance >= 0
            if window is not None:
                visible &= distance < window
            scores = tl.where(visible, scores, NEG_INF)

        new_max = tl.maximum(row_max, tl.max(scores, 1) * scale_log2)
        probs = tl.exp2(scores * scale_log2 - new_max[:, None])
        rescale = tl.exp2(row_max - new_max)
        row_max = new_max
        row_sum = row_sum * rescale + tl.sum(probs, 1)
        acc = dot(probs.to(q.dtype), values, acc * rescale[:, None])

    row_sum = tl.where(row_sum > 0, row_sum, 1.0)
    acc *= (1 / row_sum)[:, None]
    dims = tl.arange(0, q.shape[1])[None, :]
    out_mask = q_mask[:, None] & (dims < HEAD_DIM)
    if num_splits > 1:
        partials = (first_partial + tokens * num_splits + split).to(tl.int64) * NUM_HEADS + heads
        tl.store(partial_lse + partials, row_max + tl.log2(row_sum), q_mask)
        tl.store(partial_out + partials[:, None] * HEAD_DIM + dims, acc, out_mask)
    else:
        if gates is not None:
            gate_ptrs = gates + (rows * GATE_STRIDE + heads * HEAD_DIM)[:, None] + dims
            acc *= sigmoid(tl.load(gate_ptrs, out_mask, 0).to(tl.float32))
        tl.store(out + ((rows * NUM_HEADS + heads) * HEAD_DIM)[:, None] + dims, acc, out_mask)


@triton.jit
def merge_attn_states(
    out,
    partial_out,
    partial_lse,
    gates,
    merge_items,
    NUM_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    GATE_STRIDE: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
):
    """Combines the partial outputs of one head of one token, weighted by their log-sum-exps (in base 2)."""
    item = merge_items + tl.program_id(0) * MERGE_ITEM_WORDS
    head = tl.program_id(1)
    num_splits = tl.load(item)
    row = tl.load(item + 1).to(tl.int64)
    first_partial = tl.load(item + 2)
    if num_splits == 0:  # an unused item
        return

    dims = tl.program_id(2) * BLOCK_DIM + tl.arange(0, BLOCK_DIM)
    max_lse = tl.full((), INITIAL_MAX, tl.float32)
    weight_sum = 0.0
    acc = tl.zeros((BLOCK_DIM,), tl.float32)
    for start in range(0, num_splits, BLOCK_SPLITS):
        splits = start + tl.arange(0, BLOCK_SPLITS)
        partials = (first_partial + splits).to(tl.int64) * NUM_HEADS + head
        lse = tl.load(partial_lse + partials, splits < num_splits, NEG_INF)
        value_ptrs = partial_out + partials[:, None] * HEAD_DIM + dims[None, :]
        values = tl.load(value_ptrs, (splits < num_splits)[:, None] & (dims < HEAD_DIM), 0)
        new_max = tl.maximum(max_lse, tl.max(lse, 0))
        weights = tl.exp2(lse - new_max)
        rescale = tl.exp2(max_lse - new_max)
        max_lse = new_max
        weight_sum = weight_sum * rescale + tl.sum(weights, 0)
        acc = acc * rescale + tl.sum(values * weights[:, None], 0)
    acc /= weight_sum
    if gates is not None:
        acc *= sigmoid(tl.load(gates + row * GATE_STRIDE + head * HEAD_DIM + dims, dims < HEAD_DIM, 0).to(tl.float32))
    tl.store(out + (row * NUM_HEADS + head) * HEAD_DIM + dims, acc, dims < HEAD_DIM)

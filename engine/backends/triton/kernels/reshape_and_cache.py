"""Prepares a step's queries and writes its keys and values to the paged KV cache, with QK-norm and RoPE fused in.

Layout: a layer's cache is [pages, PAGE_SIZE, row], and a token's slot is page * PAGE_SIZE + position % PAGE_SIZE.

    KV heads      [key 0 | value 0 | key 1 | value 1 | ...]
    MLA           [latent | RoPE key]
    packed MLA    [latent in FP8 | a float32 scale for each FP8_GROUP | RoPE key in bfloat16]    (sliding windows)

Grid: (tokens, blocks of BLOCK_HEADS heads), for both kernels. There is no loop. A padding token has a negative page,
and writes nothing to the cache.
"""

import triton
import triton.language as tl

from engine.backends.triton.kernels.dtypes import FP8_MAX, saturating_cast
from engine.backends.triton.kernels.rms_norm import inverse_rms
from engine.backends.triton.kernels.rope import load_rotation
from engine.config import cache as cache_config

FP8_GROUP = tl.constexpr(cache_config.FP8_GROUP)
FP8_PEAK_FLOOR = tl.constexpr(cache_config.FP8_PEAK_FLOOR)


@triton.jit
def _load_slot(pages, positions, row, PAGE_SIZE: tl.constexpr):
    """Returns a token's slot in the cache, which is negative for a padding token."""
    return tl.load(pages + row).to(tl.int64) * PAGE_SIZE + tl.load(positions + row) % PAGE_SIZE


@triton.jit
def _load_norm_weights(q_norm_weight, k_norm_weight, is_query, dims, HEAD_DIM: tl.constexpr):
    q_weights = tl.load(q_norm_weight + dims, dims < HEAD_DIM, 0)
    k_weights = tl.load(k_norm_weight + dims, dims < HEAD_DIM, 0)
    return tl.where(is_query, q_weights, k_weights)


@triton.jit
def reshape_and_cache(
    q_out,
    cache,
    qkv,
    rope_table,
    q_norm_weight,
    k_norm_weight,
    pages,
    positions,
    q_norm_eps,
    k_norm_eps,
    NUM_HEADS: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    QKV_STRIDE: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
):
    """Handles BLOCK_HEADS heads of one token's fused [Q | K | V] row. Queries go to `q_out`, the rest to `cache`."""
    row = tl.program_id(0).to(tl.int64)
    slot = _load_slot(pages, positions, row, PAGE_SIZE)
    heads = (tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS))[:, None]
    dims = tl.arange(0, triton.next_power_of_2(HEAD_DIM))[None, :]
    is_query = heads < NUM_HEADS
    is_value = heads >= NUM_HEADS + NUM_KV_HEADS
    mask = (heads < NUM_HEADS + 2 * NUM_KV_HEADS) & (dims < HEAD_DIM)
    head_ptrs = qkv + row * QKV_STRIDE + heads * HEAD_DIM
    raw = tl.load(head_ptrs + dims, mask, 0).to(tl.float32)

    x = raw
    if q_norm_weight is not None:
        norm_factor = inverse_rms(raw, tl.where(is_query, q_norm_eps, k_norm_eps), HEAD_DIM)
        x = raw * norm_factor * _load_norm_weights(q_norm_weight, k_norm_weight, is_query, dims, HEAD_DIM)
    if rope_table is not None:
        partners, cos, sin = load_rotation(rope_table + row * 2 * PAIRS, dims, PAIRS, INTERLEAVED)
        other = tl.load(head_ptrs + partners, mask, 0).to(tl.float32)
        if q_norm_weight is not None:
            other = other * norm_factor * _load_norm_weights(q_norm_weight, k_norm_weight, is_query, partners, HEAD_DIM)
        x = x * cos + other * sin

    q_ptrs = q_out + (row * NUM_HEADS + heads) * HEAD_DIM + dims
    tl.store(q_ptrs, saturating_cast(x, q_out.dtype.element_ty), mask & is_query)
    index_in_slot = tl.where(is_value, 2 * (heads - NUM_HEADS - NUM_KV_HEADS) + 1, 2 * (heads - NUM_HEADS))
    kv = saturating_cast(tl.where(is_value, raw, x), cache.dtype.element_ty)  # values get neither norm nor RoPE
    tl.store(cache + (slot * 2 * NUM_KV_HEADS + index_in_slot) * HEAD_DIM + dims, kv, mask & ~is_query & (slot >= 0))


@triton.jit
def concat_and_cache_mla(
    q_rope_out,
    cache,
    queries,
    compressed_kv,
    rope_table,
    norm_weight,
    pages,
    positions,
    norm_eps,
    NUM_HEADS: tl.constexpr,
    LATENT_DIM: tl.constexpr,
    ROPE_DIM: tl.constexpr,
    NOPE_DIM: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    PACKED: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
):
    """Applies RoPE to the last ROPE_DIM dimensions of BLOCK_HEADS query heads of one token.

    The token's first program also normalises the latent, applies RoPE to the key, and writes both to the cache.
    """
    row = tl.program_id(0).to(tl.int64)
    heads = (tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS))[:, None]
    dims = tl.arange(0, triton.next_power_of_2(ROPE_DIM))[None, :]
    partners, cos, sin = load_rotation(rope_table + row * 2 * PAIRS, dims, PAIRS, INTERLEAVED)
    q_ptrs = queries + (row * NUM_HEADS + heads) * (NOPE_DIM + ROPE_DIM) + NOPE_DIM
    mask = (heads < NUM_HEADS) & (dims < ROPE_DIM)
    q_rope = tl.load(q_ptrs + dims, mask, 0).to(tl.float32) * cos
    q_rope += tl.load(q_ptrs + partners, mask, 0).to(tl.float32) * sin
    out_ptrs = q_rope_out + (row * NUM_HEADS + heads) * ROPE_DIM + dims
    tl.store(out_ptrs, saturating_cast(q_rope, q_rope_out.dtype.element_ty), mask)

    slot = _load_slot(pages, positions, row, PAGE_SIZE)
    if (tl.program_id(1) == 0) & (slot >= 0):
        compressed_kv += row * (LATENT_DIM + ROPE_DIM)
        cache += slot * SLOT_STRIDE
        key = tl.load(compressed_kv + LATENT_DIM + dims, dims < ROPE_DIM, 0).to(tl.float32) * cos
        key += tl.load(compressed_kv + LATENT_DIM + partners, dims < ROPE_DIM, 0).to(tl.float32) * sin

        groups = tl.arange(0, triton.next_power_of_2((LATENT_DIM + FP8_GROUP - 1) // FP8_GROUP))[:, None]
        columns = groups * FP8_GROUP + tl.arange(0, FP8_GROUP)[None, :]
        latent = tl.load(compressed_kv + columns, columns < LATENT_DIM, 0).to(tl.float32)
        latent *= tl.rsqrt(tl.sum(latent * latent) / LATENT_DIM + norm_eps)
        latent *= tl.load(norm_weight + columns, columns < LATENT_DIM, 0)
        if PACKED:
            group_max = tl.maximum(tl.max(tl.abs(latent), 1, keep_dims=True), FP8_PEAK_FLOOR)
            scales = tl.div_rn(group_max, FP8_MAX)
            latent = tl.div_rn(latent, scales)
            scales_ptr = (cache + LATENT_DIM).to(tl.pointer_type(tl.float32))
            tl.store(scales_ptr + groups, scales, groups < LATENT_DIM // FP8_GROUP)
            key_ptr = (cache + SLOT_STRIDE - 2 * ROPE_DIM).to(tl.pointer_type(tl.bfloat16))
            tl.store(key_ptr + dims, key, dims < ROPE_DIM)
        else:
            tl.store(cache + LATENT_DIM + dims, saturating_cast(key, cache.dtype.element_ty), dims < ROPE_DIM)
        tl.store(cache + columns, saturating_cast(latent, cache.dtype.element_ty), columns < LATENT_DIM)

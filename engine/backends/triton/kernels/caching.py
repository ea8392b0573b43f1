"""Head norms, RoPE and the cache write. A cache is [pages, PAGE, row], and a row is laid out as KVRows is."""

import triton
import triton.language as tl

from engine.backends.triton.kernels.numbers import FP8_MAX, narrow
from engine.backends.triton.kernels.rows import rms_factor
from engine.config import cache as layout

FP8_GROUP = tl.constexpr(layout.FP8_GROUP)
FP8_PEAK_FLOOR = tl.constexpr(layout.FP8_PEAK_FLOOR)


@triton.jit
def _turn(rope_table, dims, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr):
    """For each dimension: its partner, and what each of the two is multiplied by. Past the pairs nothing turns."""
    turns = dims < 2 * PAIRS
    if INTERLEAVED:
        second, pair, partner = dims % 2 == 1, dims // 2, dims ^ 1
    else:
        second = dims >= PAIRS
        pair, partner = tl.where(second, dims - PAIRS, dims), tl.where(second, dims - PAIRS, dims + PAIRS)
    sin = tl.load(rope_table + PAIRS + pair, turns, 0)
    return tl.where(turns, partner, dims), tl.load(rope_table + pair, turns, 1), tl.where(second, sin, -sin)


@triton.jit
def _slot(pages, positions, row, PAGE: tl.constexpr):
    """Negative for a padding row."""
    return tl.load(pages + row).to(tl.int64) * PAGE + tl.load(positions + row) % PAGE


@triton.jit
def _gains(query_gain, key_gain, is_query, dims, DIM: tl.constexpr):
    return tl.where(is_query, tl.load(query_gain + dims, dims < DIM, 0), tl.load(key_gain + dims, dims < DIM, 0))


@triton.jit
def place_heads(
    queries,
    cache,
    qkv,
    rope_table,
    query_gain,
    key_gain,
    pages,
    positions,
    query_eps,
    key_eps,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    QKV: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """A program takes BLOCK of a row's heads, be they of Q, K or V."""
    row = tl.program_id(0).to(tl.int64)
    slot = _slot(pages, positions, row, PAGE)
    heads = (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK))[:, None]
    dims = tl.arange(0, triton.next_power_of_2(DIM))[None, :]
    is_query, is_value = heads < HEADS, heads >= HEADS + KV_HEADS
    inside = (heads < HEADS + 2 * KV_HEADS) & (dims < DIM)
    own = qkv + row * QKV + heads * DIM
    given = tl.load(own + dims, inside, 0).to(tl.float32)
    x = given
    if query_gain is not None:
        factor = rms_factor(given, tl.where(is_query, query_eps, key_eps), DIM)
        x = given * factor * _gains(query_gain, key_gain, is_query, dims, DIM)
    if rope_table is not None:
        partners, cos, sin = _turn(rope_table + row * 2 * PAIRS, dims, PAIRS, INTERLEAVED)
        other = tl.load(own + partners, inside, 0).to(tl.float32)
        if query_gain is not None:
            other = other * factor * _gains(query_gain, key_gain, is_query, partners, DIM)
        x = x * cos + other * sin
    tl.store(queries + (row * HEADS + heads) * DIM + dims, narrow(x, queries.dtype.element_ty), inside & is_query)
    place = tl.where(is_value, 2 * (heads - HEADS - KV_HEADS) + 1, 2 * (heads - HEADS))
    stored = narrow(tl.where(is_value, given, x), cache.dtype.element_ty)
    tl.store(cache + (slot * 2 * KV_HEADS + place) * DIM + dims, stored, inside & ~is_query & (slot >= 0))


@triton.jit
def place_latent(
    turned,
    cache,
    queries,
    compressed,
    rope_table,
    gain,
    pages,
    positions,
    eps,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    ROPE: tl.constexpr,
    PLAIN: tl.constexpr,
    ROW: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    PACKED: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """A program turns the ROPE last dimensions of BLOCK query heads. A row's first also caches [latent | key]."""
    row = tl.program_id(0).to(tl.int64)
    heads = (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK))[:, None]
    dims = tl.arange(0, triton.next_power_of_2(ROPE))[None, :]
    partners, cos, sin = _turn(rope_table + row * 2 * PAIRS, dims, PAIRS, INTERLEAVED)
    own, inside = queries + (row * HEADS + heads) * (PLAIN + ROPE) + PLAIN, (heads < HEADS) & (dims < ROPE)
    x = tl.load(own + dims, inside, 0).to(tl.float32) * cos + tl.load(own + partners, inside, 0).to(tl.float32) * sin
    tl.store(turned + (row * HEADS + heads) * ROPE + dims, narrow(x, turned.dtype.element_ty), inside)

    slot = _slot(pages, positions, row, PAGE)
    if (tl.program_id(1) == 0) & (slot >= 0):
        compressed += row * (DIM + ROPE)
        cache += slot * ROW
        key = tl.load(compressed + DIM + dims, dims < ROPE, 0).to(tl.float32) * cos
        key += tl.load(compressed + DIM + partners, dims < ROPE, 0).to(tl.float32) * sin
        groups = tl.arange(0, triton.next_power_of_2((DIM + FP8_GROUP - 1) // FP8_GROUP))[:, None]
        columns = groups * FP8_GROUP + tl.arange(0, FP8_GROUP)[None, :]
        latent = tl.load(compressed + columns, columns < DIM, 0).to(tl.float32)
        latent = latent * tl.rsqrt(tl.sum(latent * latent) / DIM + eps) * tl.load(gain + columns, columns < DIM, 0)
        if PACKED:
            scales = tl.div_rn(tl.maximum(tl.max(tl.abs(latent), 1, keep_dims=True), FP8_PEAK_FLOOR), FP8_MAX)
            latent = tl.div_rn(latent, scales)
            tl.store((cache + DIM).to(tl.pointer_type(tl.float32)) + groups, scales, groups < DIM // FP8_GROUP)
            tl.store((cache + ROW - 2 * ROPE).to(tl.pointer_type(tl.bfloat16)) + dims, key, dims < ROPE)
        else:
            tl.store(cache + DIM + dims, narrow(key, cache.dtype.element_ty), dims < ROPE)
        tl.store(cache + columns, narrow(latent, cache.dtype.element_ty), columns < DIM)

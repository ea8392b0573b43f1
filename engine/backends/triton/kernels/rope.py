"""Computes RoPE's cosines and sines for the positions of a step. reshape_and_cache.py applies them.

Layout: the table is [tokens, 2 * PAIRS] in float32, with a token's cosines followed by its sines.
Grid: (tokens,). There is no loop.
"""

import math

import triton
import triton.language as tl

TAU = tl.constexpr(math.tau)


@triton.jit
def rope_table(out, positions, cycles_per_position, magnitude, PAIRS: tl.constexpr, BLOCK: tl.constexpr):
    """Fills one token's row. At a far position the angle needs float64, until its whole cycles have been dropped."""
    row = tl.program_id(0).to(tl.int64)
    pairs = tl.arange(0, BLOCK)
    cycles = tl.load(positions + row).to(tl.float64) * tl.load(cycles_per_position + pairs, pairs < PAIRS, 0)
    angle = (cycles - tl.floor(cycles + 0.5)).to(tl.float32) * TAU
    tl.store(out + row * 2 * PAIRS + pairs, tl.cos(angle) * magnitude, pairs < PAIRS)
    tl.store(out + row * 2 * PAIRS + PAIRS + pairs, tl.sin(angle) * magnitude, pairs < PAIRS)


@triton.jit
def load_rotation(table_row, dims, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr):
    """Returns (partner, cos, sin) for each dimension, such that RoPE(x)[dim] = x[dim] * cos + x[partner] * sin.

    Dimensions from 2 * PAIRS on are left as they are (partial RoPE).
    """
    is_rotated = dims < 2 * PAIRS
    if INTERLEAVED:
        is_second = dims % 2 == 1
        pair = dims // 2
        partner = dims ^ 1
    else:
        is_second = dims >= PAIRS
        pair = tl.where(is_second, dims - PAIRS, dims)
        partner = tl.where(is_second, dims - PAIRS, dims + PAIRS)
    sin = tl.load(table_row + PAIRS + pair, is_rotated, 0)
    partner = tl.where(is_rotated, partner, dims)
    cos = tl.load(table_row + pair, is_rotated, 1)
    return partner, cos, tl.where(is_second, sin, -sin)

"""Kernels with a program for each row: the embedding, RoPE's angles, copies, and RMSNorm."""

import math

import triton
import triton.language as tl

from engine.backends.triton.kernels.numbers import bits_of, from_fp8

TAU = tl.constexpr(math.tau)


@triton.jit
def resolve(tokens, sampled):
    """A negative token is the complement of the index of one of the last step's draws."""
    return tl.where(tokens < 0, tl.load(sampled + ~tokens, tokens < 0, 0), tokens)


@triton.jit
def embed(
    out,
    tokens,
    sampled,
    table,
    scales,
    first,
    scale,
    N: tl.constexpr,
    K: tl.constexpr,
    STRIDE: tl.constexpr,
    FORMAT: tl.constexpr,
    GROUP: tl.constexpr,
    RUN: tl.constexpr,
    PIECES: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    index = resolve(tl.load(tokens + row), sampled).to(tl.int64) - first
    held = (columns < K) & (index >= 0) & (index < N)
    if scales is not None:
        words, shifts = bits_of(columns, RUN, PIECES)
        codes = (tl.load(table + index * STRIDE + words, held, 0) >> shifts).to(tl.int8)
        if FORMAT == "wint4":
            codes = (codes & 15) - 8
        x = (from_fp8(codes, False) if FORMAT == "fp8" else codes).to(tl.float32)
        x *= tl.load(scales + columns // GROUP * N + index, held, 0)
    else:
        x = tl.load(table + index * STRIDE + columns, held, 0).to(tl.float32)
    tl.store(out + row * K + columns, x * scale, columns < K)


@triton.jit
def rope_table(out, positions, turns, magnitude, PAIRS: tl.constexpr, BLOCK: tl.constexpr):
    """`turns` are whole circles a position. A far position's angle needs float64 until whole circles are dropped."""
    row, pairs = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    turned = tl.load(positions + row).to(tl.float64) * tl.load(turns + pairs, pairs < PAIRS, 0)
    angle = (turned - tl.floor(turned + 0.5)).to(tl.float32) * TAU
    tl.store(out + row * 2 * PAIRS + pairs, tl.cos(angle) * magnitude, pairs < PAIRS)
    tl.store(out + row * 2 * PAIRS + PAIRS + pairs, tl.sin(angle) * magnitude, pairs < PAIRS)


@triton.jit
def copy(out, x, targets, sources, OUT: tl.constexpr, WIDTH: tl.constexpr, FIRST: tl.constexpr, BLOCK: tl.constexpr):
    """out[targets[i]] = x[sources[i]], which starts at column FIRST and has zeros on both sides."""
    target = tl.program_id(0)
    source = target
    if targets is not None:
        target = tl.load(targets + target)
    if sources is not None:
        source = tl.load(sources + source)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(
        x + source.to(tl.int64) * WIDTH + columns - FIRST, (columns >= FIRST) & (columns < FIRST + WIDTH), 0
    )
    tl.store(out + target.to(tl.int64) * OUT + columns, values, columns < OUT)


@triton.jit
def rms_factor(x, eps, WIDTH: tl.constexpr):
    """Along the last axis, which holds zeros past WIDTH."""
    return tl.rsqrt(tl.sum(x * x, len(x.shape) - 1, keep_dims=True) / WIDTH + eps)


@triton.jit
def normalise(out, x, gain, residual, eps, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0).to(tl.int64) * WIDTH + columns, columns < WIDTH
    y = tl.load(x + at, inside, 0).to(tl.float32)
    y = y * rms_factor(y, eps, WIDTH) * tl.load(gain + columns, inside, 0)
    if residual is not None:
        y += tl.load(residual + at, inside, 0).to(tl.float32)
    tl.store(out + at, y, inside)

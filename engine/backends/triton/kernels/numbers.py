"""Conversions between formats. They use bit patterns where a conversion instruction is slow, or sm_80 has none."""

import triton
import triton.language as tl

from engine.config import cache

FP8_MAX = tl.constexpr(cache.FP8_MAX)
FLOAT16_MAX = tl.constexpr(65504.0)


@triton.jit
def narrow(x, DTYPE: tl.constexpr):
    """From float32, saturating. Bytes are float8 e4m3fn."""
    if DTYPE == tl.uint8:
        size = tl.minimum(tl.abs(x), FP8_MAX)
        bits = size.to(tl.int32, bitcast=True)
        normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - ((127 - 7) << 3)  # to nearest, ties to even
        subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 0xF  # that sum's last place is 2**-9
        sign = (x.to(tl.int32, bitcast=True) >> 24) & 0x80
        return (tl.where(size < 0.015625, subnormal, normal) | sign).to(tl.uint8)
    elif DTYPE == tl.float16:
        return tl.minimum(tl.maximum(x, -FLOAT16_MAX), FLOAT16_MAX).to(tl.float16)
    else:
        return x.to(DTYPE)


@triton.jit
def from_fp8(codes, HAS_FP8: tl.constexpr):
    """To float16, exactly."""
    if HAS_FP8:
        return codes.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:  # in float16's fields, the same bits stand for a 256th of the value
        bits = (codes.to(tl.int8, bitcast=True).to(tl.int16) << 7) & -0x4080
        return bits.to(tl.float16, bitcast=True) * 256.0


@triton.jit
def _pairs(words, DTYPE: tl.constexpr):
    """[rows, n] words as [rows, 2n] 16-bit floats. It moves nothing: tensor cores take such pairs as they are."""
    halves = tl.join(words.to(tl.int16), (words >> 16).to(tl.int16))
    return tl.reshape(halves, (words.shape[0], 2 * words.shape[1])).to(DTYPE, bitcast=True)


@triton.jit
def unpack(words, PIECE: tl.constexpr, FORMAT: tl.constexpr, DTYPE: tl.constexpr):
    """One piece of a run of quantised weights, before its scale, and exactly. Each instruction makes two values.

    A small integer becomes the last bits of a float, whose leading one is then subtracted. FP8's fields go into a wider
    float's, which is then too small by the difference of their exponents' biases.
    """
    IS_BRAIN: tl.constexpr = DTYPE == tl.bfloat16
    HALF: tl.constexpr = tl.bfloat16 if IS_BRAIN else tl.float16
    LEAD: tl.constexpr = 0x43004300 if IS_BRAIN else 0x64006400  # 128 or 1,024, twice
    if FORMAT == "wint4":
        values = _pairs((words >> 4 * PIECE) & 0x000F000F | LEAD, HALF) - (136.0 if IS_BRAIN else 1032.0)
    elif FORMAT == "wint8":
        codes = words >> 8 * PIECE
        if IS_BRAIN:  # it has seven bits of fraction, so the sign bit makes 128 into 256
            values = _pairs(codes & 0x007F007F | LEAD, HALF) - _pairs(codes & 0x00800080 | LEAD, HALF)
        else:
            values = _pairs(codes & 0x00FF00FF ^ (LEAD | 0x00800080), HALF) - 1152.0
    else:
        codes = words << 8 * (1 - PIECE)
        sizes = (codes >> 4) & 0x07F007F0 if IS_BRAIN else (codes >> 1) & 0x3F803F80
        values = _pairs(codes & ~0x7FFF7FFF | sizes, HALF) * (2.0**120 if IS_BRAIN else 256.0)
    return values.to(DTYPE)


@triton.jit
def bits_of(columns, RUN: tl.constexpr, PIECES: tl.constexpr):
    """For each column of a quantised row, its word and the first of its bits there."""
    WIDTH: tl.constexpr = RUN // PIECES
    return columns // RUN * (WIDTH // 2) + columns % WIDTH // 2, columns % 2 * 16 + columns % RUN // WIDTH * (
        16 // PIECES
    )


@triton.jit
def dot(a, b, total):
    """On tensor cores. Three TF32 products give float32 operands about 21 bits."""
    if a.dtype == tl.float32:
        return tl.dot(a, b, total, input_precision="tf32x3")
    else:
        return tl.dot(a, b, total)


@triton.jit
def sigmoid(x):
    return 1.0 / (1.0 + tl.exp(-x))

"""Device functions that convert between number formats, and the arithmetic that several kernels share.

This file has no kernel of its own. Conversions work on bit patterns where the conversion instruction is slow, or where
sm_80 has none (FP8). weights.py describes the layout of the quantised words that `unpack_slice` reads.
"""

import triton
import triton.language as tl

from engine.config import cache

FP8_MAX = tl.constexpr(cache.FP8_MAX)
FLOAT16_MAX = tl.constexpr(65504.0)


@triton.jit
def saturating_cast(x, DTYPE: tl.constexpr):
    """Converts float32 to DTYPE, clamping to the range of FP8 and float16. uint8 stands for float8 e4m3fn."""
    if DTYPE == tl.uint8:
        magnitude = tl.minimum(tl.abs(x), FP8_MAX)
        bits = magnitude.to(tl.int32, bitcast=True)
        # Round the mantissa to three bits (ties to even), and change the exponent's bias from 127 to 7.
        normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - ((127 - 7) << 3)
        # The last mantissa bit of this sum is worth 2**-9, which is the spacing of FP8's subnormals.
        subnormal = (magnitude + 16384.0).to(tl.int32, bitcast=True) & 0xF
        sign = (x.to(tl.int32, bitcast=True) >> 24) & 0x80
        return (tl.where(magnitude < 0.015625, subnormal, normal) | sign).to(tl.uint8)
    elif DTYPE == tl.float16:
        return tl.minimum(tl.maximum(x, -FLOAT16_MAX), FLOAT16_MAX).to(tl.float16)
    else:
        return x.to(DTYPE)


@triton.jit
def fp8_to_float16(codes, HAS_FP8: tl.constexpr):
    """Converts e4m3fn bytes to float16, exactly. HAS_FP8 says whether the GPU has an instruction for that."""
    if HAS_FP8:
        return codes.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        # Move the sign, exponent and mantissa into float16's fields. The exponent biases differ by 8, hence the 256.
        bits = (codes.to(tl.int8, bitcast=True).to(tl.int16) << 7) & -0x4080
        return bits.to(tl.float16, bitcast=True) * 256.0


@triton.jit
def _as_half_pairs(words, DTYPE: tl.constexpr):
    """Reinterprets [rows, n] 32-bit words as [rows, 2n] 16-bit floats. This is free: tensor cores take such pairs."""
    halves = tl.join(words.to(tl.int16), (words >> 16).to(tl.int16))
    return tl.reshape(halves, (words.shape[0], 2 * words.shape[1])).to(DTYPE, bitcast=True)


@triton.jit
def unpack_slice(words, SLICE: tl.constexpr, FORMAT: tl.constexpr, DTYPE: tl.constexpr):
    """Returns one slice of a block of quantised weights as exact, unscaled floats. Each instruction yields two values.

    An integer code is placed in the low mantissa bits of a magic float, and the magic value is then subtracted. An FP8
    code's fields are moved into a 16-bit float, which is then multiplied to make up for the different exponent bias.
    """
    IS_BF16: tl.constexpr = DTYPE == tl.bfloat16
    HALF: tl.constexpr = tl.bfloat16 if IS_BF16 else tl.float16
    MAGIC: tl.constexpr = 0x43004300 if IS_BF16 else 0x64006400  # a pair of 128s, or of 1,024s
    if FORMAT == "wint4":  # subtract the magic value plus the zero point of 8
        values = _as_half_pairs((words >> 4 * SLICE) & 0x000F000F | MAGIC, HALF) - (136.0 if IS_BF16 else 1032.0)
    elif FORMAT == "wint8":
        codes = words >> 8 * SLICE
        if IS_BF16:
            # bfloat16 has only seven mantissa bits. The code's sign bit turns the subtracted 128 into 256.
            values = _as_half_pairs(codes & 0x007F007F | MAGIC, HALF) - _as_half_pairs(codes & 0x00800080 | MAGIC, HALF)
        else:
            values = _as_half_pairs(codes & 0x00FF00FF ^ (MAGIC | 0x00800080), HALF) - 1152.0
    else:
        codes = words << 8 * (1 - SLICE)
        magnitudes = (codes >> 4) & 0x07F007F0 if IS_BF16 else (codes >> 1) & 0x3F803F80
        values = _as_half_pairs(codes & ~0x7FFF7FFF | magnitudes, HALF) * (2.0**120 if IS_BF16 else 256.0)
    return values.to(DTYPE)


@triton.jit
def packed_position(columns, PACK_BLOCK: tl.constexpr, SLICES: tl.constexpr):
    """Returns, for each column of a quantised row, the index of its word and the offset of its bits in that word."""
    SLICE_WIDTH: tl.constexpr = PACK_BLOCK // SLICES
    word = columns // PACK_BLOCK * (SLICE_WIDTH // 2) + columns % SLICE_WIDTH // 2
    shift = columns % 2 * 16 + columns % PACK_BLOCK // SLICE_WIDTH * (16 // SLICES)
    return word, shift


@triton.jit
def dot(a, b, acc):
    """Returns acc + a @ b, on tensor cores. For float32 operands, three TF32 products give about 21 bits."""
    if a.dtype == tl.float32:
        return tl.dot(a, b, acc, input_precision="tf32x3")
    else:
        return tl.dot(a, b, acc)


@triton.jit
def sigmoid(x):
    return 1.0 / (1.0 + tl.exp(-x))

"""RMSNorm, with an optional residual that is added afterwards.

Layout: `x`, `residual` and `out` are [rows, WIDTH], and `weight` is [WIDTH].
Grid: (rows,). A program holds a whole row in registers, so there is no loop.
"""

import triton
import triton.language as tl


@triton.jit
def inverse_rms(x, eps, WIDTH: tl.constexpr):
    """Returns 1 / RMS along the last axis, which must hold zeros past WIDTH."""
    return tl.rsqrt(tl.sum(x * x, len(x.shape) - 1, keep_dims=True) / WIDTH + eps)


@triton.jit
def rms_norm(out, x, weight, residual, eps, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    offsets = tl.program_id(0).to(tl.int64) * WIDTH + columns
    mask = columns < WIDTH
    y = tl.load(x + offsets, mask, 0).to(tl.float32)
    y = y * inverse_rms(y, eps, WIDTH) * tl.load(weight + columns, mask, 0)
    if residual is not None:
        y += tl.load(residual + offsets, mask, 0).to(tl.float32)
    tl.store(out + offsets, y, mask)

"""Programmatic dependent launch, which lets a kernel start while the kernel before it is still running.

A decode step is hundreds of short kernels, and the memory bus idles between them. On sm_90 and later, a kernel that has
an `OVERLAP` parameter is launched early. It may prefetch weights, which never change, and must then call
`wait_for_earlier_kernels` in every program before it reads or writes anything else.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def wait_for_earlier_kernels(OVERLAP: tl.constexpr):
    """Lets the next kernel start, and then waits until all earlier kernels have ended and their writes are visible."""
    if OVERLAP:
        gdc_launch_dependents()
        gdc_wait()


@triton.jit
def prefetch_into_l2(pointers, BYTES: tl.constexpr):
    """Starts to read BYTES from each pointer into the L2 cache. Both must be multiples of 16. Needs sm_90."""
    sizes = tl.full(pointers.shape, BYTES, tl.int32)
    instruction: tl.constexpr = "cp.async.bulk.prefetch.L2.global [$1], $2; // $0 is unused"
    tl.inline_asm_elementwise(instruction, "=r,l,r", [pointers.to(tl.int64), sizes], tl.int32, is_pure=False, pack=1)

"""The Triton kernels. This package holds device code only; the modules one level up choose grids and tile sizes.

Conventions:

- An upper-case parameter is a compile-time constant. Passing None for a parameter compiles out the code that uses it.
- A "program" is Triton's word for one instance of a kernel in the launch grid, that is, a CUDA thread block.
- Whatever changes from step to step is read through a pointer, so one captured launch serves every step of its bucket.
- Offsets of rows, pages and experts are 64-bit, because a KV cache or a layer's experts may exceed 2**31 elements.
"""

"""Device code only. An upper-case parameter is a compile-time constant, and a pointer that is None is left out.

No kernel reads anything of a step but through a pointer, so one captured launch serves every step of its bucket.
Offsets of rows, pages and experts are 64-bit: a cache or a bank of experts may pass 2**31 elements.
"""

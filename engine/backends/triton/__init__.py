"""The NVIDIA backend: Triton kernels that are replayed as CUDA graphs.

This backend has never run on a GPU (see docs/gpu.md). Its tile sizes and other tuning constants are estimates, based on
published hardware limits and on the registers and shared memory that the compiler reports. None has been timed.
"""

"""The NVIDIA backend: Triton kernels over a device's buffers, replayed as graphs."""

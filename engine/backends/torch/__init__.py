"""PyTorch as the tensor library of the triton backend, for GPU hosts that have no GPU build of Paddle."""

"""Tensor parallelism: runs each rank in its own process, and presents all ranks to the engine core as one backend."""

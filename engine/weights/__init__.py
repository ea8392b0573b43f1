"""Finds a checkpoint's files, and reads its tensors as a `WeightSource`. Packing them is each backend's job."""

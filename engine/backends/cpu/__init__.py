"""The CPU backend: C++ kernels that are compiled on first use and run a whole step in one call."""

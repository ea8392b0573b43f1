"""The native backend: C++ kernels, compiled on first use, and one call a step. It never imports Paddle."""

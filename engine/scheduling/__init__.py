"""Decides which tokens each step computes, and which pages hold their KV. This package holds no tensors."""

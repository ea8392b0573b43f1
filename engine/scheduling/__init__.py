"""Decides what each step computes, and where its KV goes. No tensors."""

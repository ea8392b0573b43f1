"""A model as a list of fused ops, and what a backend is given to run it."""

"""A model as a list of fused ops, and the interface of the backends that run it."""

"""The `assist` step asks a language model to summarise the diff and to point out likely bugs.

The step is off unless the policy names a model, and the model's answer never affects the verdict.
"""

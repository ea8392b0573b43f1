"""Disaggregated prefill: a decode node fetches a prompt's KV from a prefill node, as if from a remote prefix cache."""

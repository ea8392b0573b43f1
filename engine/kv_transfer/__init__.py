"""The prefill/decode split: a decode node fetches a prompt's KV from a prefill node, as it might from its own cache."""

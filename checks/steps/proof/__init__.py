"""The `proof` step runs the tests without the change's source, to see whether any of them then fails."""

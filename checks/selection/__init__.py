"""Decides which suites run, and which of their tests run under `--at-risk`."""

"""Starts an engine and runs its steps."""

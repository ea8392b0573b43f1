"""Starts an engine core and runs its steps."""

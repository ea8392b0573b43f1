"""Selects tests and runs them on the project's own interpreter."""

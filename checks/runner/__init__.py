"""Runs pytest on the project's interpreter, with coverage tracing and an optional sandbox."""

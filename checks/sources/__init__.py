"""Reads the outside world into the model: git, policy files, Markdown, Python text and coverage reports."""

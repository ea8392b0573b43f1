"""The `tests` step runs the selected suites with pytest."""

"""Reads a CI job's log, of any size and from any CI system. The entry point is `reader.py`."""

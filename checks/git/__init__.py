"""Reads diffs and history from git, and manages the cache and the scratch copy of the working tree."""

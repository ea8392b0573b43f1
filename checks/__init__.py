"""Checks a pull request: its title and description, its code, its tests and their coverage.

Start with `pipeline.py`. docs/architecture.md describes the packages.
"""

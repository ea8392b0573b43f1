"""Loads a repository's policy, messages and templates."""

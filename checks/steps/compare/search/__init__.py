"""Runs programs on both versions of the project until they differ, and then shrinks and confirms the difference."""

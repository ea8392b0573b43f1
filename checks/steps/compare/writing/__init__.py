"""Turns a difference into a test in the style of the project, verifies that test, and makes the patch."""

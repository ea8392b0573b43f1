"""Verifies a pull request and shows its evidence."""

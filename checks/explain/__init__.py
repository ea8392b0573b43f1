"""Explains why a CI job failed, from its log."""

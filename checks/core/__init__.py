"""The data types and small utilities that every other package shares."""

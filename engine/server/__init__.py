"""The API server and its router. docs/serving-architecture.md follows one request through this package.

The command line imports only `settings` before a command runs.
"""

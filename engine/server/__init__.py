"""The API server and its router. docs/serving-architecture.md explains their design.

The command line imports only `settings` before a command runs.
"""

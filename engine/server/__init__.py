"""The OpenAI-compatible server and its router. Only `settings` is imported before a command runs."""

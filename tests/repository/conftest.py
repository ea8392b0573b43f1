"""These tests read the engine's files. Among those of `checks`, that would tie its whole map to the engine."""

from tests.checks.conftest import _isolated, repo  # noqa: F401

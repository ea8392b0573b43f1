"""The `commands` step runs the policy's `[commands.NAME]`, such as mypy or pre-commit, and blocks if one fails."""

"""Stores the files that `checks` keeps between runs, in `.git/checks/`. The user may delete any of them at any time."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from checks.git.repository import Repository


@dataclass(frozen=True)
class Cache:
    folder: Path

    @classmethod
    def of(cls, repository: Repository) -> "Cache":
        """Return the cache that all worktrees of a repository share."""
        return cls(repository.common_dir / "checks")

    def read(self, name: str) -> dict[str, Any]:
        """Return the JSON object in a file. A missing or damaged file reads as empty, as it can be computed again."""
        try:
            value = json.loads((self.folder / name).read_bytes())
        except (OSError, ValueError):
            return {}
        return value if isinstance(value, dict) else {}

    def write(self, name: str, text: str) -> Path | None:
        """Replace a file atomically, and return its path.

        Return None if it cannot be written, because a read-only git folder must not make a check fail.
        """
        path = self.folder / name
        temporary_path = path.with_name(f"{path.name}.{os.getpid()}")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            temporary_path.write_text(text, encoding="utf-8", errors="replace")
            return temporary_path.replace(path)
        except OSError:
            return None

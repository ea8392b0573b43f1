"""Files that `checks` keeps between runs, under the git folder. Any of them may be deleted at any time."""

import json
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from checks.git.repository import Repository


@dataclass(frozen=True)
class Cache:
    folder: Path

    @classmethod
    def of(cls, repository: Repository) -> "Cache":
        return cls(repository.common_dir / "checks")

    def read(self, name: str) -> dict[str, Any]:
        """An entry that is absent or damaged is empty: it only costs the time to make it again."""
        try:
            value = json.loads((self.folder / name).read_bytes())
        except (OSError, ValueError):
            return {}
        return value if isinstance(value, dict) else {}

    def write(self, name: str, text: str) -> Path | None:
        """Replaces an entry in one step. None where the git folder is read-only, which must not fail a check."""
        path = self.folder / name
        draft = path.with_name(f"{path.name}.{os.getpid()}")
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            draft.write_text(text, encoding="utf-8", errors="replace")
            return draft.replace(path)
        return None

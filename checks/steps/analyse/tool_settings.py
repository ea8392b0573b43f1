"""Reads whether, and how, the project has configured ruff and ty."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from checks.core.errors import CannotCheck
from checks.core.files import read_setting, read_toml
from checks.core.paths import parent_folders
from checks.python.project import Project

_RUFF_SELECTION_KEYS = {"select", "extend-select", "extend"}  # `extend` inherits the rules of another file


def read_tool_settings(project: Project, tool: str) -> list[dict[str, Any]]:
    """Return each table of settings for a tool, from the project's folder and the repository's folders above it."""
    tables = []
    for folder in (project.root, *parent_folders(project.root)):
        for name in (f"{tool}.toml", f".{tool}.toml", "pyproject.toml"):
            # An invalid file must not end the run. The tool cannot use it either, and the caller handles its failure.
            with suppress(CannotCheck):
                table = _read_table(project.top / folder / name, tool)
                if isinstance(table, dict):
                    tables.append(table)
    return tables


def _read_table(file: Path, tool: str) -> object:
    if not file.is_file():
        return None
    if file.name != "pyproject.toml":
        return read_toml(file)
    tools = read_setting(file, "tool")
    return tools.get(tool) if isinstance(tools, dict) else None


def selects_ruff_rules(settings: dict[str, Any]) -> bool:
    """Return whether a table of ruff's settings chooses which rules to apply."""
    keys = set(settings)
    if isinstance(settings.get("lint"), dict):
        keys.update(settings["lint"])
    return bool(keys & _RUFF_SELECTION_KEYS)

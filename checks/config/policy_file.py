"""Finds and reads a repository's policy."""

from pathlib import Path
from typing import Any

from pydantic import ValidationError

from checks.config.policy_errors import SEE_DOCS, describe_validation_error
from checks.config.registry import all_rules, policy_model
from checks.core.errors import CannotCheck, suggest_choice
from checks.core.files import read_toml
from checks.core.policy import POLICY_FILE, FoundPolicy, Policy

_PRESETS = Path(__file__).parent / "presets"


def find_policy(start: Path, top: Path) -> FoundPolicy:
    """The policy nearest to the folder `start`, looking no higher than `top`."""
    for folder in (start, *start.parents):
        own, shared = folder / POLICY_FILE, folder / "pyproject.toml"
        table = _in_pyproject(read_toml(shared)) if shared.is_file() else None
        if own.is_file() and table is not None:
            raise CannotCheck(f"There are two policies: {own} and [tool.checks] in {shared}.", "Keep one of them.")
        if table is not None:
            return FoundPolicy(parse_policy(table, str(shared), "tool.checks."), shared)
        if own.is_file():
            table = read_toml(own)
            # It may have been moved here from pyproject.toml, with its headings.
            if list(table) == ["tool"] and (moved := _in_pyproject(table)) is not None:
                return FoundPolicy(parse_policy(moved, str(own), "tool.checks."), own)
            return FoundPolicy(parse_policy(table, str(own)), own)
        if folder == top:
            break
    return FoundPolicy(policy_model()(), None)


def _in_pyproject(file: dict[str, Any]) -> Any:
    return file["tool"].get("checks") if isinstance(file.get("tool"), dict) else None


def preset_names() -> list[str]:
    return sorted(path.stem for path in _PRESETS.glob("*.toml"))


def parse_policy(table: object, file: str = POLICY_FILE, prefix: str = "") -> Policy:
    """Lays `table` over its preset. `file` and `prefix` say where it stands, for errors."""
    if not isinstance(table, dict):
        raise CannotCheck(f"{file}: `{prefix.rstrip('.')}` must be a table.", SEE_DOCS)
    if (preset := table.get("preset")) is not None:
        if preset not in preset_names():
            raise CannotCheck(
                f"{file}: `{prefix}preset` is `{preset}`, which is no preset.", suggest_choice(preset, preset_names())
            )
        table = _overlaid(read_toml(_PRESETS / f"{preset}.toml"), table)
    try:
        policy = policy_model().model_validate(table)
    except ValidationError as error:
        raise describe_validation_error(error, table, file, prefix) from None
    for rule in policy.levels:
        if rule not in all_rules():
            raise CannotCheck(
                f"{file}: unknown rule `{prefix}levels.{rule}`.",
                suggest_choice(rule, [known.id for known in all_rules()]),
            )
    return policy


def _overlaid(base: dict[str, Any], over: dict[str, Any]) -> dict[str, Any]:
    """Tables merge key by key; anything else is replaced."""
    return base | {
        key: _overlaid(base[key], value) if isinstance(value, dict) and isinstance(base.get(key), dict) else value
        for key, value in over.items()
    }

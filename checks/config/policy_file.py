"""Finds a repository's policy file, applies its preset, and validates it."""

from pathlib import Path
from typing import Any

from pydantic import ValidationError

from checks.config.policy_errors import SEE_DOCS, describe_validation_error
from checks.config.registry import all_rules, policy_model
from checks.core.errors import CannotCheck, suggest_choice
from checks.core.files import read_toml
from checks.core.policy import POLICY_FILE, FoundPolicy, Policy
from checks.steps.commands.policy import CommandsKeys

_PRESETS_FOLDER = Path(__file__).parent / "presets"
_PYPROJECT_PREFIX = "tool.checks."


def find_policy(start: Path, top: Path) -> FoundPolicy:
    """Return the policy in the folder `start` or in the nearest folder above it, up to `top`, or else the defaults."""
    for folder in (start, *start.parents):
        found = _read_policy_in(folder)
        if found:
            return found
        if folder == top:
            break
    return FoundPolicy(policy_model()(), None)


def _read_policy_in(folder: Path) -> FoundPolicy | None:
    checks_toml = folder / POLICY_FILE
    pyproject = folder / "pyproject.toml"
    pyproject_table = _tool_checks_table(read_toml(pyproject)) if pyproject.is_file() else None
    if pyproject_table is not None:
        if checks_toml.is_file():
            raise CannotCheck(
                f"There are two policies: {checks_toml} and [tool.checks] in {pyproject}.", "Keep only one of them."
            )
        return FoundPolicy(parse_policy(pyproject_table, str(pyproject), _PYPROJECT_PREFIX), pyproject)
    if not checks_toml.is_file():
        return None

    content = read_toml(checks_toml)
    # People who move their policy out of pyproject.toml often keep its [tool.checks] headings.
    nested_table = _tool_checks_table(content) if list(content) == ["tool"] else None
    if nested_table is not None:
        return FoundPolicy(parse_policy(nested_table, str(checks_toml), _PYPROJECT_PREFIX), checks_toml)
    return FoundPolicy(parse_policy(content, str(checks_toml)), checks_toml)


def _tool_checks_table(content: dict[str, Any]) -> Any:
    tools = content.get("tool")
    return tools.get("checks") if isinstance(tools, dict) else None


def preset_names() -> list[str]:
    return sorted(path.stem for path in _PRESETS_FOLDER.glob("*.toml"))


def parse_policy(table: object, file: str = POLICY_FILE, prefix: str = "") -> Policy:
    """Return the policy that a TOML table describes, with the preset's values for the keys that it does not set.

    Error messages name `file`, and put `prefix` before each key.
    """
    if not isinstance(table, dict):
        raise CannotCheck(f"{file}: `{prefix.rstrip('.')}` must be a table.", SEE_DOCS)
    preset = table.get("preset")
    if preset is not None:
        if preset not in preset_names():
            raise CannotCheck(
                f"{file}: `{prefix}preset` is `{preset}`, but there is no such preset.",
                suggest_choice(preset, preset_names()),
            )
        table = _merge_tables(read_toml(_PRESETS_FOLDER / f"{preset}.toml"), table)
    try:
        policy = policy_model().model_validate(table)
    except ValidationError as error:
        raise describe_validation_error(error, table, file, prefix) from None
    if not policy.suites and not CommandsKeys.of(policy).commands:
        raise CannotCheck(f"{file}: `{prefix}suites` may be empty only if there are `commands`.", SEE_DOCS)
    for rule_id in policy.levels:
        if rule_id not in all_rules():
            known_ids = [rule.id for rule in all_rules()]
            raise CannotCheck(f"{file}: unknown rule `{prefix}levels.{rule_id}`.", suggest_choice(rule_id, known_ids))
    return policy


def _merge_tables(preset: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Merge nested tables key by key. Any other value in `overrides`, including a list, replaces the preset's."""
    merged = dict(preset)
    for key, value in overrides.items():
        if isinstance(value, dict) and isinstance(preset.get(key), dict):
            merged[key] = _merge_tables(preset[key], value)
        else:
            merged[key] = value
    return merged

"""Finds and reads a repository's policy."""

import tomllib
from collections.abc import Iterable
from dataclasses import dataclass
from difflib import get_close_matches
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import ValidationError

from checks.model.errors import CannotCheck
from checks.model.finding import RULES
from checks.model.policy import Policy
from checks.sources.text import read_text

if TYPE_CHECKING:
    from pydantic_core import ErrorDetails

POLICY_FILE = "checks.toml"
_PRESETS = Path(__file__).parents[1] / "presets"
_SEE_DOCS = "docs/policy.md in Paddock lists every key."


@dataclass(frozen=True)
class FoundPolicy:
    policy: Policy
    file: Path | None


def find_policy(start: Path, top: Path) -> FoundPolicy:
    """The policy nearest to the folder `start`, looking no higher than `top`."""
    for folder in (start, *start.parents):
        own, shared = folder / POLICY_FILE, folder / "pyproject.toml"
        table = policy_in_pyproject(read_toml(shared)) if shared.is_file() else None
        if own.is_file() and table is not None:
            raise CannotCheck(f"There are two policies: {own} and [tool.checks] in {shared}.", "Keep one of them.")
        if table is not None:
            return FoundPolicy(parse_policy(table, str(shared), "tool.checks."), shared)
        if own.is_file():
            table = read_toml(own)
            if (
                list(table) == ["tool"] and (moved := policy_in_pyproject(table)) is not None
            ):  # from pyproject.toml, as it was
                return FoundPolicy(parse_policy(moved, str(own), "tool.checks."), own)
            return FoundPolicy(parse_policy(table, str(own)), own)
        if folder == top:
            break
    return FoundPolicy(Policy(), None)


def policy_in_pyproject(file: dict[str, Any]) -> Any:
    return file["tool"].get("checks") if isinstance(file.get("tool"), dict) else None


def read_toml(path: Path) -> dict[str, Any]:
    """The result is shared, and must not be changed."""
    try:
        return _parsed(read_text(path, "the file"))
    except tomllib.TOMLDecodeError as error:
        raise CannotCheck(f"{path} is not valid TOML: {error}.", "Correct that line.") from None
    except RecursionError:
        raise CannotCheck(f"{path} is nested too deeply.", "Flatten it.") from None


@lru_cache(maxsize=32)  # several steps read pyproject.toml, and the bot reads the same words at each event
def _parsed(text: str) -> dict[str, Any]:
    return tomllib.loads(text)


def preset_names() -> list[str]:
    return sorted(path.stem for path in _PRESETS.glob("*.toml"))


def parse_policy(table: object, file: str = POLICY_FILE, prefix: str = "") -> Policy:
    """Lays `table` over its preset. `file` and `prefix` say where it stands, for errors."""
    if not isinstance(table, dict):
        raise CannotCheck(f"{file}: `{prefix.rstrip('.')}` must be a table.", _SEE_DOCS)
    if (preset := table.get("preset")) is not None:
        if preset not in preset_names():
            raise CannotCheck(
                f"{file}: `{prefix}preset` is `{preset}`, which is no preset.", nearest(preset, preset_names())
            )
        table = _overlaid(read_toml(_PRESETS / f"{preset}.toml"), table)
    try:
        policy = Policy.model_validate(table)
    except ValidationError as error:
        # A misspelt key explains a missing one, so it goes first.
        problem = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
        raise _explained(problem, table, file, prefix) from None
    for rule in policy.levels:
        if rule not in RULES:
            raise CannotCheck(f"{file}: unknown rule `{prefix}levels.{rule}`.", nearest(rule, RULES))
    return policy


def nearest(name: object, choices: Iterable[str]) -> str:
    choices = list(choices)
    close = get_close_matches(str(name).lower(), choices, 1, cutoff=0.5)
    return f"Did you mean `{close[0]}`?" if close else f"The choices are: {', '.join(choices)}."


def _overlaid(base: dict[str, Any], over: dict[str, Any]) -> dict[str, Any]:
    """Tables merge key by key; anything else is replaced."""
    return base | {
        key: _overlaid(base[key], value) if isinstance(value, dict) and isinstance(base.get(key), dict) else value
        for key, value in over.items()
    }


def _explained(problem: "ErrorDetails", table: dict[str, Any], file: str, prefix: str) -> CannotCheck:
    steps: list[str | int] = []
    value: Any = table
    for step in problem["loc"]:  # pydantic adds the names of types to the place; keep what the user wrote
        if (isinstance(value, dict) and step in value) or (isinstance(value, list) and isinstance(step, int)):
            steps.append(step)
            value = value[step]  # type: ignore[index]
    key = prefix + ".".join(map(str, steps))
    if problem["type"] == "extra_forbidden":
        return CannotCheck(f"{file}: unknown key `{key}`.", _right_key(steps))
    if problem["type"] == "missing":
        return CannotCheck(f"{file}: `{key}` lacks the key `{problem['loc'][-1]}`.", _SEE_DOCS)
    reason = problem["msg"].removeprefix("Value error, ").replace("a valid tuple", "a list")
    reason = reason.replace("a valid dictionary", "a table").partition(" or instance of")[0]
    shown = "" if isinstance(value, dict | list) else f" is {value!r}, which"
    return CannotCheck(f"{file}: `{key}`{shown} is wrong: {reason[0].lower()}{reason[1:]}.", _SEE_DOCS)


def _right_key(steps: list[str | int]) -> str:
    """The nearest key of the same table, or the table in which this very key belongs."""
    schema = Policy.model_json_schema()

    def resolved(node: dict[str, Any]) -> dict[str, Any]:
        node = node.get("anyOf", [node])[0]
        return dict(schema["$defs"][node["$ref"].rpartition("/")[2]]) if "$ref" in node else node

    node = schema
    for step in steps[:-1]:
        named = node.get("properties", {}).get(step)
        node = resolved(named or node.get("items") or next(iter(node["patternProperties"].values())))
    wrong = steps[-1]
    if len(steps) > 1 and wrong in schema["properties"]:
        return f"`{wrong}` belongs at the top of the policy, above the first table."
    for name, child in schema["properties"].items():
        if wrong in resolved(child).get("properties", {}):
            return f"Did you mean `{name}.{wrong}`?"
    return nearest(wrong, node["properties"])

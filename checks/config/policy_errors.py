"""Says what is wrong with a policy in the terms of its file, where pydantic speaks of Python's types."""

import json
from typing import Any

from pydantic import ValidationError

from checks.config.registry import policy_model
from checks.core.errors import CannotCheck, suggest_choice

SEE_DOCS = "docs/policy.md in Paddock lists every key."

_WANTED = {  # by the first word of pydantic's name for an error
    "bool": "true or false",
    "dict": "a table",
    "float": "a number",
    "int": "a whole number",
    "model": "a table",
    "tuple": "a list",
}


def describe_validation_error(error: ValidationError, table: dict[str, Any], file: str, prefix: str) -> CannotCheck:
    # A misspelt key explains a missing one, so it goes first.
    problem = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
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
        return CannotCheck(f"{file}: `{key}` lacks the key `{problem['loc'][-1]}`.", SEE_DOCS)
    wanted = "true, false or a date" if steps == ["advisory"] else _WANTED.get(problem["type"].partition("_")[0])
    reason = f"it must be {wanted}" if wanted else problem["msg"].removeprefix("Value error, ")
    reason = reason.replace("Input should", "it must").replace("a valid string", "text in quotes")
    shown = ""
    if problem["loc"][-1] == "[key]":
        shown = " has a name that"
    elif not isinstance(value, dict | list):
        shown = f" is {json.dumps(value, ensure_ascii=False, default=str)}, which"
    remedy = SEE_DOCS
    if steps[0] in ("suites", "hardware") and len(steps) <= 2 and wanted == "a table":
        remedy = f"Give each a table with its name, such as `[{prefix}{steps[0]}.NAME]`."
    return CannotCheck(f"{file}: `{key}`{shown} is wrong: {reason[0].lower()}{reason[1:]}.", remedy)


def _right_key(steps: list[str | int]) -> str:
    """The nearest key of the same table, or the table in which this very key belongs."""
    schema = policy_model().model_json_schema()

    def resolved(node: dict[str, Any]) -> dict[str, Any]:
        node = node.get("anyOf", [node])[0]
        return dict(schema["$defs"][node["$ref"].rpartition("/")[2]]) if "$ref" in node else node

    node = schema
    for step in steps[:-1]:
        named = node.get("properties", {}).get(step)
        node = resolved(named or node.get("items") or node["additionalProperties"])
    wrong = steps[-1]
    if len(steps) > 1 and wrong in schema["properties"]:
        return f"`{wrong}` belongs at the top of the policy, above the first table."
    for name, child in schema["properties"].items():
        if wrong in resolved(child).get("properties", {}):
            return f"Did you mean `{name}.{wrong}`?"
    return suggest_choice(wrong, node["properties"])

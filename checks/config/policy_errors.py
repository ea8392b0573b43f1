"""Rewords pydantic's validation errors, which speak of Python types, in the terms of the user's TOML file."""

import json
from collections.abc import Sequence
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from checks.config.registry import policy_model
from checks.core.errors import CannotCheck, suggest_choice

SEE_DOCS = "docs/policy.md in Paddock lists every key."

KeyPath = list[str | int]  # the keys and list indexes that lead to a value, such as ["suites", "unit", "tests", 0]
JsonSchema = dict[str, Any]

# The first word of a pydantic error type, such as `bool_parsing`, names the Python type that it expected.
_TOML_NAME_OF_TYPE = {
    "bool": "true or false",
    "dict": "a table",
    "float": "a number",
    "int": "a whole number",
    "model": "a table",
    "tuple": "a list",
}
_TABLES_OF_NAMED_TABLES = ("suites", "hardware", "commands", "measurements")


def describe_validation_error(error: ValidationError, table: dict[str, Any], file: str, prefix: str) -> CannotCheck:
    """Return an error about one problem in the policy `table`. `prefix` is put before the name of the key."""
    # An unknown key is reported first, because a misspelt key also causes an error about the missing right one.
    unknown_keys = [problem for problem in error.errors() if problem["type"] == "extra_forbidden"]
    problem = (unknown_keys or error.errors())[0]
    key_path, value = _find_value(table, problem["loc"])
    key = prefix + ".".join(str(part) for part in key_path)

    if unknown_keys:
        return CannotCheck(f"{file}: unknown key `{key}`.", _suggest_key(key_path))
    if problem["type"] == "missing":
        return CannotCheck(f"{file}: `{key}` lacks the required key `{problem['loc'][-1]}`.", SEE_DOCS)

    if problem["loc"][-1] == "[key]":  # the name of a table is wrong, as in [suites."unit tests"]
        subject = f"`{key}` has a name that"
    elif isinstance(value, dict | list):
        subject = f"`{key}`"
    else:
        subject = f"`{key}` is {json.dumps(value, ensure_ascii=False, default=str)}, which"

    expected_type = _expected_type(problem, key_path)
    reason = f"it must be {expected_type}" if expected_type else _reword(problem["msg"])
    remedy = SEE_DOCS
    if expected_type == "a table" and key_path[0] in _TABLES_OF_NAMED_TABLES and len(key_path) <= 2:
        remedy = f"Write one table for each, with its name in the heading, such as `[{prefix}{key_path[0]}.NAME]`."
    return CannotCheck(f"{file}: {subject} is wrong: {reason}.", remedy)


def _find_value(table: dict[str, Any], location: Sequence[str | int]) -> tuple[KeyPath, Any]:
    """Follow an error's location through the user's table, skipping the type names that pydantic inserts into it."""
    key_path: KeyPath = []
    value: Any = table
    for part in location:
        is_key = isinstance(value, dict) and part in value
        is_index = isinstance(value, list) and isinstance(part, int)
        if is_key or is_index:
            key_path.append(part)
            value = value[part]
    return key_path, value


def _expected_type(problem: ErrorDetails, key_path: KeyPath) -> str | None:
    if key_path == ["advisory"]:  # pydantic reports each member of this union on its own
        return "true, false or a date"
    python_type = problem["type"].partition("_")[0]
    return _TOML_NAME_OF_TYPE.get(python_type)


def _reword(pydantic_message: str) -> str:
    message = pydantic_message.removeprefix("Value error, ")
    message = message.replace("Input should", "it must").replace("a valid string", "text in quotes")
    return message[0].lower() + message[1:]


def _suggest_key(key_path: KeyPath) -> str:
    """Return the table in which an unknown key belongs, or else the most similar key of the table that it is in."""
    root = policy_model().model_json_schema()
    *table_path, unknown_key = key_path
    if table_path and unknown_key in root["properties"]:
        return f"`{unknown_key}` belongs at the top of the policy, above the first table."
    for table_name, table_schema in root["properties"].items():
        if unknown_key in _resolve(table_schema, root).get("properties", {}):
            return f"Did you mean `{table_name}.{unknown_key}`?"

    schema = root
    for part in table_path:
        # The part is a known key, an index in a list of tables, or a name that the user chose, such as a suite's.
        child = schema.get("properties", {}).get(part) or schema.get("items") or schema["additionalProperties"]
        schema = _resolve(child, root)
    return suggest_choice(unknown_key, schema["properties"])


def _resolve(schema: JsonSchema, root: JsonSchema) -> JsonSchema:
    """Return the schema of a table, looking through `Optional` and following a `$ref`."""
    if "anyOf" in schema:
        schema = schema["anyOf"][0]
    if "$ref" in schema:
        schema = root["$defs"][schema["$ref"].removeprefix("#/$defs/")]
    return schema

"""Reads the types of a function's parameters from its JSON Schema, for formats that write strings without quotes."""

from collections.abc import Mapping
from typing import Any

from engine.frontend.tool_parsers.reply_reader import JsonSchema

_MAX_ALTERNATIVES = 256  # references can make a schema of few characters stand for very many alternatives
_JSON_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}


def json_type(value: object) -> str:
    return _JSON_TYPES.get(type(value), "null")


def alternatives(schema: object, root: JsonSchema) -> list[JsonSchema]:
    """Splits a schema at its references, unions and lists of types, into schemas that each have at most one `type`.

    A value fits the schema if it fits one of them. A schema that cannot be split is returned as it is.
    """
    found: list[JsonSchema] = []
    pending = [schema]
    for _ in range(_MAX_ALTERNATIVES):
        if not pending:
            return found
        current = pending.pop(0)
        if not isinstance(current, Mapping):
            found.append({})
            continue
        parts = _split(current, root)
        if parts is None:
            found.append(current)
        else:
            pending += parts
    return [schema if isinstance(schema, Mapping) else {}]


def allowed_types(schema: object, root: JsonSchema) -> set[str] | None:
    """Returns the JSON types that a value may have, or None if the schema does not say."""
    types: set[str] = set()
    for alternative in alternatives(schema, root):
        values = listed_values(alternative)
        if values is not None:
            types.update(map(json_type, values))
        elif isinstance(alternative.get("type"), str):
            types.add(alternative["type"])
        else:
            return None
    if types & {"number", "integer"}:
        types |= {"number", "integer"}
    return types


def listed_values(schema: JsonSchema) -> list[Any] | None:
    """Returns the values of the schema's `const` or `enum`, if it has one."""
    if "const" in schema:
        return [schema["const"]]
    values = schema.get("enum")
    return values if isinstance(values, list) else None


def standalone_schema(schema: JsonSchema, root: JsonSchema) -> JsonSchema:
    """Returns a part of `root` as a schema of its own, with root's options and a copy of all that it refers to."""
    names: dict[str, str] = {}  # by reference
    pending: list[tuple[str, JsonSchema]] = []

    def with_local_references(value: object) -> Any:
        if isinstance(value, list):
            return [with_local_references(item) for item in value]
        if not isinstance(value, Mapping):
            return value
        copy = {key: with_local_references(item) for key, item in value.items() if key != "x-guidance"}
        target = _referenced_schema(value.get("$ref"), root)
        if target is not None:
            if value["$ref"] not in names:
                names[value["$ref"]] = f"reference{len(names)}"
                pending.append((names[value["$ref"]], target))
            copy["$ref"] = f"#/$defs/{names[value['$ref']]}"
        return copy

    standalone: dict[str, Any] = with_local_references(schema)
    definitions = {}
    while pending:
        name, target = pending.pop()
        definitions[name] = with_local_references(target)
    if definitions:
        standalone["$defs"] = definitions
    if "x-guidance" in root:
        standalone["x-guidance"] = root["x-guidance"]
    return standalone


def _split(schema: JsonSchema, root: JsonSchema) -> list[JsonSchema] | None:
    def without(keyword: str) -> dict[str, Any]:
        return {key: value for key, value in schema.items() if key != keyword}

    target = _referenced_schema(schema.get("$ref"), root)
    if target is not None:
        return [{**without("$ref"), **target}]
    for keyword in "anyOf", "oneOf", "allOf":
        parts = schema.get(keyword)
        is_union = isinstance(parts, list) and (keyword != "allOf" or len(parts) == 1)
        if is_union and all(isinstance(part, Mapping) for part in schema[keyword]):
            return [{**without(keyword), **part} for part in schema[keyword]]
    if isinstance(schema.get("type"), list) and listed_values(schema) is None:
        return [{**schema, "type": name} for name in schema["type"]]
    return None


def _referenced_schema(reference: object, root: JsonSchema) -> JsonSchema | None:
    if not isinstance(reference, str) or reference.partition("/")[0] != "#":
        return None
    target: object = root
    for key in reference.split("/")[1:]:
        if not isinstance(target, Mapping):
            return None
        target = target.get(key.replace("~1", "/").replace("~0", "~"))
    return target if isinstance(target, Mapping) else None

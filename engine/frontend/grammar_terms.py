"""Writes single terms of llguidance's Lark syntax. This module uses the standard library only."""

import json
from collections.abc import Mapping
from typing import Any

from engine.config import EngineError

ANY_TEXT = "/(?s:.*)/"
# The time to compile a grammar grows with the square of the number of properties in one object of a JSON Schema.
MAX_PROPERTIES = 1000


def json_term(schema: Mapping[str, Any], **options: object) -> str:
    """Returns a Lark term for compact JSON that fits `schema`.

    `options` are llguidance's. The schema's own `x-guidance` object overrides them.
    """
    _check_property_counts(schema)
    schema_options = schema.get("x-guidance", {})
    if not isinstance(schema_options, Mapping):
        raise EngineError(f"x-guidance is {schema_options!r:.80}; expected an object")
    given_options = {name: value for name, value in options.items() if value}
    all_options = {"whitespace_flexible": False, **given_options, **schema_options}
    return "%json " + json.dumps({**schema, "x-guidance": all_options}, ensure_ascii=False, separators=(",", ":"))


def literal(text: str) -> str:
    """Returns a Lark string literal that matches exactly `text`."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def sequence(*texts: str) -> str:
    """Returns a term for these texts in a row, or an empty string if they are all empty."""
    text = "".join(texts)
    return literal(text) if text else ""


def _check_property_counts(schema: Mapping[str, Any]) -> None:
    unvisited: list[object] = [schema]
    while unvisited:
        value = unvisited.pop()
        if isinstance(value, list):
            unvisited += value
        elif isinstance(value, Mapping):
            for names in value.get("properties"), value.get("required"):
                if isinstance(names, dict | list) and len(names) > MAX_PROPERTIES:
                    raise EngineError(f"an object in the schema has more than {MAX_PROPERTIES} properties")
            unvisited += value.values()

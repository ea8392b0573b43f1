"""Writes terms of llguidance's Lark syntax, and limits their size. This module uses the standard library only."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from engine.config import EngineError

ANY_TEXT = "/(?s:.*)/"
MAX_GRAMMAR_CHARACTERS = 1 << 17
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


def check_grammar_text(grammar: str) -> str:
    """Returns the text unchanged, unless it is too long or is not valid Unicode."""
    if len(grammar) > MAX_GRAMMAR_CHARACTERS:
        raise EngineError(f"the schema or grammar has {len(grammar)} characters; the limit is {MAX_GRAMMAR_CHARACTERS}")
    try:
        grammar.encode()
    except UnicodeEncodeError:
        raise EngineError("the schema or grammar is not valid Unicode") from None
    return grammar


def check_schema_size(schema: object) -> None:
    """Refuses a schema, or a list of them, that is too large for a grammar, before any work is spent on it."""
    check_grammar_text(json.dumps(schema, ensure_ascii=False, separators=(",", ":")))


def join_within_limit(separator: str, terms: Iterable[str]) -> str:
    """Joins terms, but refuses as soon as they are too long for a grammar, so that the rest are never built."""
    kept = []
    length = 0
    for term in terms:
        length += len(term)
        if length > MAX_GRAMMAR_CHARACTERS:
            raise EngineError(f"the grammar has over {length - 1} characters; the limit is {MAX_GRAMMAR_CHARACTERS}")
        kept.append(term)
    return separator.join(kept)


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

"""Reduces a JSON Schema that is not `strict` to the part that llguidance can enforce."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from engine.frontend.grammar_terms import check_schema_size, json_term

_CACHED_PATTERNS = 256
# The value of each of these keywords maps names to schemas, so its keys are not keywords.
_KEYWORDS_WITH_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions", "dependentSchemas")
_KEYWORDS_WITH_DATA = ("const", "enum", "default", "examples", "x-guidance")


def lenient_schema(schema: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a copy in which llguidance ignores the keywords that it lacks, and without the patterns that it refuses.

    llguidance's own `lenient` option covers unknown keywords and formats, but not a pattern with a look-ahead.
    """
    check_schema_size(schema)
    relaxed: dict[str, Any] = _without_refused_patterns(schema)
    options = relaxed.get("x-guidance", {})
    if isinstance(options, Mapping):
        relaxed["x-guidance"] = {"lenient": True, **options}
    return relaxed


def _without_refused_patterns(schema: object) -> Any:
    if isinstance(schema, list):
        return [_without_refused_patterns(item) for item in schema]
    if not isinstance(schema, Mapping):
        return schema

    kept = {}
    for keyword, value in schema.items():
        if keyword in _KEYWORDS_WITH_DATA:
            kept[keyword] = value
        elif keyword in _KEYWORDS_WITH_NAMED_SCHEMAS and isinstance(value, Mapping):
            kept[keyword] = {name: _without_refused_patterns(subschema) for name, subschema in value.items()}
        elif keyword != "pattern" or (isinstance(value, str) and _can_enforce(value)):
            kept[keyword] = _without_refused_patterns(value)

    name_patterns = kept.get("patternProperties")
    if isinstance(name_patterns, Mapping) and not all(map(_can_enforce, name_patterns)):
        del kept["patternProperties"]
        kept.pop("additionalProperties", None)  # it would now apply to the names that the patterns allowed
    return kept


@lru_cache(_CACHED_PATTERNS)
def _can_enforce(pattern: str) -> bool:
    grammar = f"start: {json_term({'type': 'string', 'pattern': pattern})}"
    from llguidance import LLMatcher  # slow to import

    is_error, _ = LLMatcher.validate_grammar_with_warnings(grammar.encode(errors="replace").decode())
    return not is_error

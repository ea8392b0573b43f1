"""Reduces a JSON Schema that is not `strict` to the part that llguidance can enforce."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from llguidance import LLMatcher

from engine.frontend.grammar_terms import json_term

_CACHED_PATTERNS = 256
_MAX_CHECKED_PATTERNS = 256  # in one schema; each check compiles the pattern
# The value of each of these keywords maps names to schemas, so its keys are not keywords.
_KEYWORDS_WITH_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions", "dependentSchemas")
_KEYWORDS_WITH_DATA = ("const", "enum", "default", "examples", "x-guidance")


def lenient_schema(schema: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a copy in which llguidance ignores the keywords that it lacks, and without the patterns that it refuses.

    llguidance's own `lenient` option covers unknown keywords and formats, but not a pattern with a look-ahead.
    """
    relaxed: dict[str, Any] = _PatternFilter().filter(schema)
    options = relaxed.get("x-guidance", {})
    if isinstance(options, Mapping):
        relaxed["x-guidance"] = {"lenient": True, **options}
    return relaxed


class _PatternFilter:
    def __init__(self) -> None:
        self._checked: set[str] = set()

    def filter(self, schema: object) -> Any:
        if isinstance(schema, list):
            return [self.filter(item) for item in schema]
        if not isinstance(schema, Mapping):
            return schema

        filtered = {}
        for keyword, value in schema.items():
            if keyword in _KEYWORDS_WITH_DATA:
                filtered[keyword] = value
            elif keyword in _KEYWORDS_WITH_NAMED_SCHEMAS and isinstance(value, Mapping):
                filtered[keyword] = {name: self.filter(subschema) for name, subschema in value.items()}
            elif keyword != "pattern" or self._keeps(value):
                filtered[keyword] = self.filter(value)

        name_patterns = filtered.get("patternProperties")
        if isinstance(name_patterns, Mapping) and not all(map(self._keeps, name_patterns)):
            del filtered["patternProperties"]
            filtered.pop("additionalProperties", None)  # it would now apply to the names that the patterns allowed
        return filtered

    def _keeps(self, pattern: object) -> bool:
        if not isinstance(pattern, str):
            return False
        if pattern not in self._checked and len(self._checked) == _MAX_CHECKED_PATTERNS:
            return False
        self._checked.add(pattern)
        return _can_enforce(pattern)


@lru_cache(_CACHED_PATTERNS)
def _can_enforce(pattern: str) -> bool:
    grammar = f"start: {json_term({'type': 'string', 'pattern': pattern})}"
    is_error, _ = LLMatcher.validate_grammar_with_warnings(grammar.encode(errors="replace").decode())
    return not is_error

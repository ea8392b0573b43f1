"""Translates each kind of structured output into llguidance's Lark syntax."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import gbnf_to_lark, is_lark_syntax

from engine.config import EngineError
from engine.config.field_errors import errors_for_field
from engine.config.sampling import StructuredOutputsParams

MAX_GRAMMAR_CHARACTERS = 1 << 17
# The time to compile a grammar grows with the square of each of these counts.
MAX_PROPERTIES = 1000  # in one object of a JSON Schema
MAX_GBNF_RULES = 1000


@dataclass(frozen=True)
class Grammar:
    """The grammar that a request's output must follow."""

    lark: str
    field: str  # the request field that asked for the grammar, which an error about the grammar names

    @classmethod
    def from_params(cls, params: StructuredOutputsParams, field: str) -> "Grammar":
        with errors_for_field(field):
            return cls(_to_lark(params), field)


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


def check_grammar_text(grammar: str) -> str:
    """Returns the text unchanged, unless it is too long or is not valid Unicode."""
    if len(grammar) > MAX_GRAMMAR_CHARACTERS:
        raise EngineError(f"the schema or grammar has {len(grammar)} characters; the limit is {MAX_GRAMMAR_CHARACTERS}")
    try:
        grammar.encode()
    except UnicodeEncodeError:
        raise EngineError("the schema or grammar is not valid Unicode") from None
    return grammar


def _to_lark(params: StructuredOutputsParams) -> str:
    if params.grammar is not None:
        check_grammar_text(params.grammar)
        return check_grammar_text(_from_lark_or_gbnf(params.grammar))
    if params.regex is not None:
        check_grammar_text(params.regex)
        return f"start: /{regex_to_lark(params.regex, 'dw')}/"
    if params.choice is not None:
        # The choices form one terminal, so a thousand of them cost a step no more than two do.
        alternatives = " | ".join(map(literal, params.choice))
        return check_grammar_text(f"start: CHOICE\nCHOICE: {alternatives}")
    schema = params.json if isinstance(params.json, Mapping) else {"type": "object"}
    return check_grammar_text(f"start: {json_term(schema, whitespace_pattern=params.whitespace_pattern)}")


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


def _from_lark_or_gbnf(grammar: str) -> str:
    grammar = grammar.removeprefix("\N{BYTE ORDER MARK}")
    if is_lark_syntax(grammar):
        return grammar
    if grammar.count("::=") > MAX_GBNF_RULES:
        raise EngineError(f"the grammar has more than {MAX_GBNF_RULES} GBNF rules; in Lark it may have more")
    try:
        return gbnf_to_lark(grammar)
    except Exception as error:  # the converter raises nothing narrower
        raise EngineError(f"the grammar has no Lark `start:` rule, and is not GBNF either: {error!s:.300}") from None

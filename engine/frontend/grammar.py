"""Writes each form of structured output in llguidance's Lark syntax."""

import json
from collections.abc import Mapping
from typing import Any

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import gbnf_to_lark, is_lark_syntax

from engine.config import EngineError
from engine.config.sampling import StructuredOutputsParams

MAX_GRAMMAR_CHARACTERS = 1 << 17
# The time to compile either of these grows with its square.
MAX_PROPERTIES = 1000  # of one object
MAX_GBNF_RULES = 1000


def to_lark(structure: StructuredOutputsParams) -> str:
    """A whole grammar."""
    if structure.grammar is not None:
        return within_limit(_from_lark_or_gbnf(within_limit(structure.grammar)))
    if structure.regex is not None:
        return f"start: /{regex_to_lark(within_limit(structure.regex), 'dw')}/"
    if structure.choice is not None:  # as one terminal, a thousand choices cost a step no more than two
        return within_limit(f"start: CHOICE\nCHOICE: {' | '.join(map(literal, structure.choice))}")
    schema = structure.json if isinstance(structure.json, Mapping) else {"type": "object"}
    return within_limit(f"start: {json_term(schema, whitespace_pattern=structure.whitespace_pattern)}")


def json_term(schema: Mapping[str, Any], **options: object) -> str:
    """Compact JSON that fits `schema`. The options, and then the schema's own `x-guidance`, go to llguidance."""
    _check_width(schema)
    own = schema.get("x-guidance", {})
    if not isinstance(own, Mapping):
        raise EngineError(f"x-guidance is {own!r:.80}; expected an object")
    chosen = {"whitespace_flexible": False, **{name: value for name, value in options.items() if value}, **own}
    return "%json " + json.dumps({**schema, "x-guidance": chosen}, ensure_ascii=False, separators=(",", ":"))


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def within_limit(grammar: str) -> str:
    if len(grammar) > MAX_GRAMMAR_CHARACTERS:
        raise EngineError(f"the schema or grammar has {len(grammar)} characters; the limit is {MAX_GRAMMAR_CHARACTERS}")
    try:
        grammar.encode()
    except UnicodeEncodeError:
        raise EngineError("the schema or grammar is not valid Unicode") from None
    return grammar


def _check_width(schema: Mapping[str, Any]) -> None:
    unseen: list[object] = [schema]
    while unseen:
        if isinstance(value := unseen.pop(), Mapping):
            named = (value.get("properties"), value.get("required"))
            if any(isinstance(names, dict | list) and len(names) > MAX_PROPERTIES for names in named):
                raise EngineError(f"an object in the schema has more than {MAX_PROPERTIES} properties")
            unseen += value.values()
        elif isinstance(value, list):
            unseen += value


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

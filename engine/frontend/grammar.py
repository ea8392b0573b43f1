"""Translates each kind of structured output into llguidance's Lark syntax."""

from collections.abc import Mapping
from dataclasses import dataclass

from engine.config import EngineError
from engine.config.field_errors import errors_for_field
from engine.config.sampling import StructuredOutputsParams
from engine.frontend.grammar_terms import check_grammar_text, json_term, literal

MAX_GBNF_RULES = 1000  # the time to compile a grammar grows with the square of this count


@dataclass(frozen=True)
class Grammar:
    """The grammar that a request's output must follow."""

    lark: str
    field: str  # the request field that asked for the grammar, which an error about the grammar names
    # The output continues this text, which is the end of the prompt, if it can be the start of a match.
    written_text: str = ""
    # If the model's own choice for the first token of its answer breaks `lark`, the answer follows this grammar. That
    # keeps a model that wants to answer in words from being pushed into a tool call, as the likelier of the two.
    fallback_lark: str | None = None

    @classmethod
    def from_params(cls, params: StructuredOutputsParams, field: str) -> "Grammar":
        with errors_for_field(field):
            return cls(_to_lark(params), field)


def _to_lark(params: StructuredOutputsParams) -> str:
    from llguidance import regex_to_lark  # slow to import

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


def _from_lark_or_gbnf(grammar: str) -> str:
    from llguidance.gbnf_to_lark import gbnf_to_lark, is_lark_syntax

    grammar = grammar.removeprefix("\N{BYTE ORDER MARK}")
    if is_lark_syntax(grammar):
        return grammar
    if grammar.count("::=") > MAX_GBNF_RULES:
        raise EngineError(f"the grammar has more than {MAX_GBNF_RULES} GBNF rules; in Lark it may have more")
    try:
        return gbnf_to_lark(grammar)
    except Exception as error:  # the converter raises nothing narrower
        raise EngineError(f"the grammar has no Lark `start:` rule, and is not GBNF either: {error!s:.300}") from None

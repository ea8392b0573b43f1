"""Says which tools a reply may call, and writes the grammar that enforces that."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from engine.config import EngineError
from engine.frontend.grammar_leniency import lenient_schema
from engine.frontend.grammar_terms import (
    ANY_TEXT,
    check_grammar_text,
    check_schema_size,
    join_within_limit,
    literal,
    sequence,
)
from engine.frontend.tool_parsers import harmony
from engine.frontend.tool_parsers.reply_parser import ReplyFormat
from engine.frontend.tool_parsers.reply_reader import JsonSchema
from engine.frontend.tool_parsers.tool_call_format import ToolCallFormat

# A function as chat templates take it: a `name`, and optionally `description`, `parameters` and `strict`.
Function = Mapping[str, Any]

_LINE_BREAKS = r"/\n{1,3}/"
_WHITESPACE = r"/[ \n]{1,3}/"  # models and templates differ in what they put around a call
# In a format without tags, a reply that opens with a brace, after any white space and square brackets, is a call.
_TEXT_THAT_OPENS_NO_CALL = r"/[\s\[]*[^\s\[{](?s:.*)/"
# With any of these, a schema may need properties that its own `properties` does not list.
_KEYWORDS_THAT_ADD_PROPERTIES = ("$ref", "allOf", "anyOf", "oneOf", "minProperties")


@dataclass(frozen=True)
class ToolChoice:
    """The functions that a reply may call."""

    functions: Sequence[Function] = ()
    required: bool = False  # the reply must consist of calls
    parallel: bool = True  # the reply may hold more than one call

    @property
    def needs_grammar(self) -> bool:
        if not self.functions:
            return False
        has_strict_function = any(function.get("strict") for function in self.functions)
        return self.required or has_strict_function or not self.parallel


def reply_grammar(
    reply_format: ReplyFormat, tool_choice: ToolChoice, content_lark: str | None, think_token: int | None = None
) -> str:
    """Returns the Lark grammar of a whole reply: any reasoning content, which is free text, and then the rest.

    The rest is tool calls, or an answer. The answer follows the grammar `content_lark` if that is given.
    """
    tool_format = reply_format.tool_format
    structured = bool(content_lark)
    if tool_format is harmony.HARMONY:
        has_calls = bool(tool_choice.functions)
        rules = harmony.reply_rules(has_calls=has_calls, has_answer=not tool_choice.required, structured=structured)
    elif reply_format.reasoning_state == "none" and not tool_choice.functions and content_lark:
        return content_lark
    else:
        rules = [
            f"start: {_reasoning_term(reply_format, think_token)} reply",
            f"reasoning: reasoning_text {_LINE_BREAKS}?",
            f"reasoning_text[lazy]: {ANY_TEXT} {literal(reply_format.reasoning_tags.close)}",
            *_reply_rules(tool_format, tool_choice, structured=structured),
        ]
    if tool_choice.functions:
        check_schema_size([function.get("parameters") for function in tool_choice.functions])
        alternatives = (_call_term(tool_format, function) for function in tool_choice.functions)
        rules += [f"call: {join_within_limit(' | ', alternatives)}", *tool_format.syntax.rules()]
    if content_lark and not tool_choice.required:
        rules.append(f"content: %lark {{\n{content_lark}\n}}")
    return check_grammar_text("\n".join(rules))


def _reasoning_term(reply_format: ReplyFormat, think_token: int | None) -> str:
    if reply_format.reasoning_state == "none":
        return ""
    if reply_format.reasoning_state == "open":
        return "reasoning"
    if reply_format.reasoning_state == "closed":
        return f"{_LINE_BREAKS}?"
    # Where the opening tag is one token, only that token opens reasoning content, so a stray "<" does not force it.
    opening = literal(reply_format.reasoning_tags.open) if think_token is None else f"<[{think_token}]>"
    before_reasoning = reply_format.tool_format.before_reasoning
    if before_reasoning:
        opening = f"{literal(before_reasoning)}? {opening}"
    return f"({opening} reasoning)?"


def _reply_rules(tool_format: ToolCallFormat, tool_choice: ToolChoice, *, structured: bool) -> list[str]:
    """Returns the rule `reply`, for all that follows the reasoning content, and the rules that it uses."""
    if not tool_choice.functions:
        return ["reply: content"]

    calls_rule = f"calls: {_calls_term(tool_format, parallel=tool_choice.parallel)}"
    tags = [tag for tag in (tool_format.opening, *tool_format.other_openings) if tag]
    opening = f"({' | '.join(map(literal, tags))})" if tags else ""
    if opening and not tool_format.opening:
        opening += "?"
    if tool_choice.required:
        return [f"reply: {_WHITESPACE}? {opening} calls", calls_rule]
    if structured:
        return [f"reply: {_WHITESPACE}? {opening} calls | content", calls_rule]
    if tool_format.opening:
        return [
            "reply: TEXT | text_and_tag calls",
            f"TEXT: {ANY_TEXT}",
            f"text_and_tag[lazy]: TEXT {opening}",
            calls_rule,
        ]
    starts_with_tag = f"({' | '.join(map(literal, tags))}) {ANY_TEXT}"
    text = f"{_TEXT_THAT_OPENS_NO_CALL} & ~({starts_with_tag})" if tags else _TEXT_THAT_OPENS_NO_CALL
    return [f"reply: {opening} calls | TEXT", f"TEXT: {text}", calls_rule]


def _calls_term(tool_format: ToolCallFormat, *, parallel: bool) -> str:
    """Returns the term for all of a reply's calls, from after the tag that opens them."""
    list_tags, call_tags = tool_format.list_tags, tool_format.call_tags
    closed_call = f"call {sequence(call_tags.close)}"
    terms = [closed_call]
    if list_tags.open:
        terms.insert(0, f"{_WHITESPACE}? {sequence(tool_format.list_padding, call_tags.open)}")
    if parallel and tool_format.separator.isspace():
        # A model may end its last call with a line break too, so a line break must not commit it to another call.
        terms.append(f"({_WHITESPACE}? {sequence(call_tags.open)} {closed_call})* {_WHITESPACE}?")
    elif parallel:
        terms.append(f"({sequence(tool_format.separator, call_tags.open)} {closed_call})*")
    if list_tags.close:  # after a call's own closing tag the list's may be missing, as in a template of DeepSeek-R1
        terms.append(literal(list_tags.close) + ("?" if call_tags.close else ""))
    return " ".join(terms)


def _call_term(tool_format: ToolCallFormat, function: Function) -> str:
    return tool_format.syntax.term(function["name"], _arguments_schema(function), strict=bool(function.get("strict")))


def _arguments_schema(function: Function) -> JsonSchema:
    """A function that is not `strict` is held to as much of its schema as llguidance can enforce."""
    schema = {"type": "object", **(function.get("parameters") or {"properties": {}})}
    if schema["type"] != "object":
        raise EngineError(f"the parameters of {function['name']} have type {schema['type']!r:.80}; expected 'object'")
    if _lists_all_properties(schema):
        schema.setdefault("additionalProperties", False)  # a function cannot take arguments that a model makes up
    return schema if function.get("strict") else lenient_schema(schema)


def _lists_all_properties(schema: Mapping[str, Any]) -> bool:
    if any(keyword in schema for keyword in _KEYWORDS_THAT_ADD_PROPERTIES):
        return False
    properties = schema.get("properties")
    required = schema.get("required", [])
    if not isinstance(properties, dict) or not isinstance(required, list):
        return False
    return all(str(name) in properties for name in required)

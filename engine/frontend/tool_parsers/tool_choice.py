"""Says which tools a reply may call, and writes the grammar that enforces that."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from engine.config import EngineError
from engine.frontend.grammar import check_grammar_text, json_term, literal
from engine.frontend.markers import THINK
from engine.frontend.tool_parsers.reply_parser import ReasoningState, ReplyFormat
from engine.frontend.tool_parsers.tool_call_format import ToolCallFormat

# A function as chat templates take it: a `name`, and optionally `description`, `parameters` and `strict`.
Function = Mapping[str, Any]

_ANY_TEXT = "/(?s:.*)/"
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
    if reply_format.reasoning_state == "none" and not tool_choice.functions and content_lark:
        return content_lark
    rules = [
        f"start: {_reasoning_term(reply_format.reasoning_state, think_token)} reply",
        r"reasoning: reasoning_text /\n{1,2}/?",
        f"reasoning_text[lazy]: {_ANY_TEXT} {literal(THINK.close)}",
        *_reply_rules(reply_format.tool_format, tool_choice, structured=bool(content_lark)),
    ]
    if content_lark and not tool_choice.required:
        rules.append(f"content: %lark {{\n{content_lark}\n}}")
    return check_grammar_text("\n".join(rules))


def _reasoning_term(reasoning_state: ReasoningState, think_token: int | None) -> str:
    if reasoning_state == "none":
        return ""
    if reasoning_state == "open":
        return "reasoning"
    if think_token is None:
        return f"({literal(THINK.open)} reasoning)?"
    # Where <think> is one token, only that token opens reasoning content, so a stray "<" does not force it.
    return f"(<[{think_token}]> reasoning)?"


def _reply_rules(tool_format: ToolCallFormat, tool_choice: ToolChoice, *, structured: bool) -> list[str]:
    """Returns the rule `reply`, for all that follows the reasoning content, and the rules that it uses."""
    if not tool_choice.functions:
        return ["reply: content"]

    # The rule `calls` begins after the first call's opening tag.
    opening_tag = literal(tool_format.tags.open) if tool_format.tags else ""
    alternatives = [_call_term(tool_format, function) for function in tool_choice.functions]
    call_rules = [f"call: {' | '.join(alternatives)}"]
    if tool_choice.parallel:
        call_rules.append(f"calls: call ({literal(tool_format.separator)} {opening_tag} call)*")
    else:
        call_rules.append("calls: call")

    if tool_choice.required:
        return [f"reply: {opening_tag} calls", *call_rules]
    if structured:
        return [f"reply: {opening_tag} calls | content", *call_rules]
    if tool_format.tags:
        return [
            "reply: TEXT | text_and_tag calls",
            f"TEXT: {_ANY_TEXT}",
            f"text_and_tag[lazy]: TEXT {opening_tag}",
            *call_rules,
        ]
    return [f"reply: calls | {_TEXT_THAT_OPENS_NO_CALL}", *call_rules]


def _call_term(tool_format: ToolCallFormat, function: Function) -> str:
    """Returns the Lark term for one call of a function, from after its opening tag to the end of its closing tag."""
    before_arguments = tool_format.call_prefix(function["name"])
    after_arguments = "}"
    if tool_format.tags:
        before_arguments = "\n" + before_arguments
        after_arguments += "\n" + tool_format.tags.close
    return f"{literal(before_arguments)} {_arguments_term(function)} {literal(after_arguments)}"


def _arguments_term(function: Function) -> str:
    """Returns the Lark term for a function's arguments.

    A function that is not `strict` is held to as much of its schema as llguidance can enforce. The spacing is that of
    the calls which chat templates write, and so of the calls that models have learnt.
    """
    schema = {"type": "object", **(function.get("parameters") or {"properties": {}})}
    if schema["type"] != "object":
        raise EngineError(f"the parameters of {function['name']} have type {schema['type']!r:.80}; expected 'object'")
    if _lists_all_properties(schema):
        schema.setdefault("additionalProperties", False)  # a function cannot take arguments that a model makes up
    return json_term(schema, lenient=not function.get("strict"), item_separator=", ", key_separator=": ")


def _lists_all_properties(schema: Mapping[str, Any]) -> bool:
    if any(keyword in schema for keyword in _KEYWORDS_THAT_ADD_PROPERTIES):
        return False
    properties = schema.get("properties")
    required = schema.get("required", [])
    if not isinstance(properties, dict) or not isinstance(required, list):
        return False
    return all(str(name) in properties for name in required)

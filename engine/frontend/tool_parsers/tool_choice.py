"""Offers tools to a model: in the prompt if its template cannot, and in a grammar that enforces the calls."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from engine.config import EngineError
from engine.frontend.chat_template import Message
from engine.frontend.grammar import json_term, literal, within_limit
from engine.frontend.markers import THINK
from engine.frontend.tool_parsers.formats import ToolCallFormat
from engine.frontend.tool_parsers.reply_parser import ReplyFormat

_ANY_TEXT = "/(?s:.*)/"


@dataclass(frozen=True)
class ToolChoice:
    """The functions that a reply may call, each as OpenAI's API describes one."""

    functions: Sequence[Mapping[str, Any]] = ()
    required: bool = False
    several: bool = True

    @property
    def needs_grammar(self) -> bool:
        strict = any(function.get("strict") for function in self.functions)
        return bool(self.functions) and (self.required or strict or not self.several)


def reply_grammar(form: ReplyFormat, offer: ToolChoice, content: str | None, think_token: int | None = None) -> str:
    """Any thought is free. After it come calls, or what the grammar `content` allows.

    Where the vocabulary has a `think_token`, only that opens a thought: a stray "<" does not force one.
    """
    if form.reasoning_state == "none" and not offer.functions and content:
        return content
    opening = literal(THINK.open) if think_token is None else f"<[{think_token}]>"
    reasoning_state = {"none": "", "open": "thought", "possible": f"({opening} thought)?"}[form.reasoning_state]
    rules = [
        f"start: {reasoning_state} reply",
        r"thought: thinking /\n{1,2}/?",
        f"thinking[lazy]: {_ANY_TEXT} {literal(THINK.close)}",
        *_reply_rules(form.tool_format, offer, structured=bool(content)),
    ]
    if content and not offer.required:
        rules.append(f"content: %lark {{\n{content}\n}}")
    return within_limit("\n".join(rules))


def _reply_rules(tool_format: ToolCallFormat, offer: ToolChoice, *, structured: bool) -> list[str]:
    if not offer.functions:
        return ["reply: content"]
    tags = tool_format.tags
    opening, gap, closing = (literal(tags.open), "\n", f"\n{tags.close}") if tags else ("", "", "")
    calls = [
        f"{literal(gap + tool_format.head(function['name']))} {_arguments(function)} {literal('}' + closing)}"
        for function in offer.functions
    ]
    rules = [
        f"call: {' | '.join(calls)}",
        f"calls: call ({literal(tool_format.separator)} {opening} call)*" if offer.several else "calls: call",
    ]
    if offer.required or structured:
        return [f"reply: {opening} calls" + " | content" * (not offer.required), *rules]
    if tags:
        return ["reply: WORDS | lead calls", f"WORDS: {_ANY_TEXT}", f"lead[lazy]: WORDS {opening}", *rules]
    return [r"reply: calls | /[\s\[]*[^\s\[{](?s:.*)/", *rules]


def _arguments(function: Mapping[str, Any]) -> str:
    """A function that is not `strict` is held to as much of its schema as llguidance can enforce.

    The spacing is that of the calls which chat templates write, and so of those which models have learnt.
    """
    schema = {"type": "object", **(function.get("parameters") or {"properties": {}})}
    if schema["type"] != "object":
        raise EngineError(f"the parameters of {function['name']} have type {schema['type']!r:.80}; expected 'object'")
    properties, required = schema.get("properties"), schema.get("required", [])
    plain = schema.keys().isdisjoint(("$ref", "allOf", "anyOf", "oneOf", "minProperties"))
    if plain and isinstance(properties, dict) and isinstance(required, list) and {*map(str, required)} <= {*properties}:
        schema.setdefault("additionalProperties", False)  # a function cannot take arguments that a model makes up
    return json_term(schema, lenient=not function.get("strict"), item_separator=", ", key_separator=": ")


def tools_as_plain_messages(
    messages: Sequence[Message], functions: Sequence[Mapping[str, Any]], tool_format: ToolCallFormat
) -> list[Message]:
    """The conversation for a template that knows no tools: functions, calls and results become plain content."""
    plain = [_plain(message, tool_format) for message in messages]
    if not functions:
        return plain
    listed = "\n".join(json.dumps(function, ensure_ascii=False) for function in functions)
    example = tool_format.spell("function_name", '{"parameter": "value"}')
    advice = f"You can call these functions:\n{listed}\n\nTo call one, reply in this form:\n{example}"
    if plain and plain[0]["role"] == "system":
        return [{"role": "system", "content": f"{plain[0]['content']}\n\n{advice}"}, *plain[1:]]
    return [{"role": "system", "content": advice}, *plain]


def _plain(message: Message, tool_format: ToolCallFormat) -> Message:
    if message["role"] == "tool":
        return {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}
    functions = [call["function"] for call in message.get("tool_calls", ())]
    calls = [tool_format.spell(f["name"], json.dumps(f["arguments"], ensure_ascii=False)) for f in functions]
    content = "\n".join(filter(None, (message["content"], tool_format.separator.join(calls))))
    return {key: value for key, value in message.items() if key != "tool_calls"} | {"content": content}

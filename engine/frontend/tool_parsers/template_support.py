"""Finds out what a chat template can do with tools, by rendering small conversations with it."""

import json
from dataclasses import dataclass
from itertools import product
from typing import Any

from engine.config import EngineError
from engine.frontend.chat_template import ChatTemplate, Message

_NAME = "probed_function"
_VALUES = ("first_probed_value", "second_probed_value")
_QUESTION = {"role": "user", "content": "A question."}
PROBED_FUNCTION: dict[str, Any] = {
    "name": _NAME,
    "description": "A function.",
    "parameters": {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}},
}


@dataclass(frozen=True)
class TemplateSupport:
    """The defaults describe a template that knows nothing of tools."""

    describes_tools: bool = False  # it writes the offered functions into the prompt
    writes_calls: bool = False  # it writes an assistant message's `tool_calls`
    takes_arguments_as_text: bool = False  # it needs a call's arguments as JSON text, and not as an object
    empty_content: str | None = ""  # the `content` that it expects of a message that has only calls
    takes_content_beside_calls: bool = True
    takes_parallel_calls: bool = True  # it writes a message's second call too
    takes_malformed_arguments: bool = True  # it renders a call whose arguments are not a JSON object
    needs_complete_functions: bool = False  # it fails for a function without a `description` or `parameters`


def probe_template(template: ChatTemplate) -> TemplateSupport:
    describes_tools = template.reads("tools")
    # The right `content` gives the shorter prompt. The wrong one adds "None" or an empty turn, or fails.
    lengths = {}
    for as_text, content in product((False, True), ("", None)):
        prompt = _render_calls(template, _VALUES[:1], content, as_text=as_text)
        if prompt is not None and f"'{_VALUES[0]}'" not in prompt:  # single quotes come from Python's `str` of a dict
            lengths[as_text, content] = len(prompt)
    if not lengths:
        # A template that is made for tools may have refused the probe for a reason of its own, so it is trusted.
        return TemplateSupport(describes_tools, describes_tools and "tool_calls" in template.source(tools=True))

    as_text, empty_content = min(lengths, key=lambda form: (form[0], lengths[form]))  # an object is preferred to text
    return TemplateSupport(
        describes_tools=describes_tools,
        writes_calls=True,
        takes_arguments_as_text=as_text,
        empty_content=empty_content,
        takes_content_beside_calls=_render_calls(template, _VALUES[:1], "Text.", as_text=as_text) is not None,
        takes_parallel_calls=_render_calls(template, _VALUES, empty_content, as_text=as_text) is not None,
        takes_malformed_arguments=_takes_malformed_arguments(template, empty_content),
        needs_complete_functions=_render(template, [_QUESTION], {"name": _NAME}) is None,
    )


def _render_calls(template: ChatTemplate, values: tuple[str, ...], content: str | None, *, as_text: bool) -> str | None:
    """Returns the prompt after one call for each value, or None if the template fails or leaves a call out."""
    calls: list[dict[str, Any]] = []
    results = []
    for index, value in enumerate(values):
        call_id = f"probe000{index}"
        arguments = json.dumps({"key": value}) if as_text else {"key": value}
        calls.append({"id": call_id, "type": "function", "function": {"name": _NAME, "arguments": arguments}})
        results.append({"role": "tool", "tool_call_id": call_id, "name": _NAME, "content": "A result."})
    messages: list[Message] = [_QUESTION, {"role": "assistant", "content": content, "tool_calls": calls}, *results]
    prompt = _render(template, messages, PROBED_FUNCTION)
    return prompt if prompt is not None and all(value in prompt for value in values) else None


def _takes_malformed_arguments(template: ChatTemplate, content: str | None) -> bool:
    call = {"id": "probe0000", "type": "function", "function": {"name": _NAME, "arguments": '{"key": "cut sho'}}
    result = {"role": "tool", "tool_call_id": call["id"], "name": _NAME, "content": "A result."}
    messages: list[Message] = [_QUESTION, {"role": "assistant", "content": content, "tool_calls": [call]}, result]
    return _render(template, messages, PROBED_FUNCTION) is not None


def _render(template: ChatTemplate, messages: list[Message], function: dict[str, Any]) -> str | None:
    try:
        return template.render(messages, {"tools": [{"type": "function", "function": function}]})
    except EngineError:
        return None

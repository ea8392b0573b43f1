"""Builds the messages and functions of a Conversation, in the one form that every API translates its own into."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from engine.config import EngineError
from engine.frontend.chat_template import Message, check_messages
from engine.frontend.images.content import ImageUrl, join_parts
from engine.frontend.tool_parsers.tool_choice import Function


def tool_call(call_id: str | None, name: str, arguments: object) -> dict[str, Any]:
    """Returns an earlier call as chat templates expect it, with its arguments as an object and not as JSON text."""
    arguments = arguments or {}
    if isinstance(arguments, str):
        # A call that was cut short is part of the conversation too, so text that is not JSON is kept as it is.
        with suppress(ValueError, RecursionError):
            arguments = json.loads(arguments)
    return {"id": call_id or "", "type": "function", "function": {"name": name, "arguments": arguments}}


def read_messages(messages: Sequence[Message]) -> list[Message]:
    """Checks the messages that a Python caller has written in OpenAI's form. Keys that are not known are kept."""
    if isinstance(messages, list | tuple):
        messages = [_with_joined_parts(message, index) for index, message in enumerate(messages)]
    check_messages(messages)
    checked: list[Message] = []
    for index, message in enumerate(messages):
        if message.get("tool_calls"):
            calls = [_read_tool_call(call, index) for call in message["tool_calls"]]
            message = {**message, "content": message.get("content") or "", "tool_calls": calls}
        checked.append(message)
    return checked


def read_functions(tools: Sequence[Mapping[str, Any]]) -> list[Function]:
    """Checks the tools that a Python caller has written in OpenAI's form, and returns their functions."""
    functions = []
    for tool in tools:
        function = tool.get("function", tool) if isinstance(tool, Mapping) else None
        if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
            raise EngineError(f'a tool is {tool!r:.80}; expected {{"type": "function", "function": {{"name": ...}}}}')
        functions.append(function)
    return functions


def _with_joined_parts(message: Message, message_index: int) -> Message:
    if not isinstance(message, Mapping) or not isinstance(message.get("content"), list):
        return message
    return {**message, **join_parts(_read_part(part, message_index) for part in message["content"])}


def _read_part(part: object, message_index: int) -> str | ImageUrl:
    match part:
        case {"type": "text", "text": str(text)}:
            return text
        case {"type": "image_url", "image_url": {"url": str(url)} | str(url)}:
            return ImageUrl(url)
    raise EngineError(
        f"the content of message {message_index} has the part {part!r:.80}; expected "
        '{"type": "text", "text": ...} or {"type": "image_url", "image_url": {"url": ...}}'
    )


def _read_tool_call(call: object, message_index: int) -> dict[str, Any]:
    if isinstance(call, Mapping):
        function = call.get("function", call)
        if isinstance(function, Mapping) and isinstance(function.get("name"), str):
            return tool_call(str(call.get("id") or ""), function["name"], function.get("arguments"))
    raise EngineError(
        f'message {message_index} has the call {call!r:.80}; expected {{"function": {{"name": ..., "arguments": ...}}}}'
    )

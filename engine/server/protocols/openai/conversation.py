"""Translates OpenAI's messages, tools and tool_choice into the frontend's Conversation and ToolChoice."""

from collections.abc import Sequence
from typing import Any

import msgspec

from engine.config.field_errors import FieldError
from engine.frontend.chat_processor import Conversation
from engine.frontend.chat_template import Message
from engine.frontend.images.content import ImageUrl, join_parts
from engine.frontend.messages import tool_call
from engine.frontend.tool_parsers.tool_choice import Function, ToolChoice
from engine.server.protocols.openai.bodies import (
    AllowedChoice,
    ChatBody,
    ChatMessage,
    NamedChoice,
    Part,
    TokenizeBody,
    Tool,
)

_TEXT_PART_TYPES = ("text", "input_text", "output_text")


def to_conversation(body: ChatBody | TokenizeBody, tools: Sequence[Tool]) -> Conversation:
    """`tools` are those that go into the prompt."""
    messages = [_to_message(message, f"messages[{index}]") for index, message in enumerate(body.messages or ())]
    return Conversation(
        messages=messages,
        tools=[_to_function(tool) for tool in tools],
        chat_template_kwargs=body.chat_template_kwargs,
        add_generation_prompt=body.add_generation_prompt,
        continue_final_message=body.continue_final_message,
    )


def to_tool_choice(body: ChatBody) -> ToolChoice:
    functions: dict[str, Function] = {}
    for tool in body.tools:
        if tool.function.name in functions:
            raise FieldError(f"tools has more than one function named {tool.function.name!r}", "tools")
        functions[tool.function.name] = _to_function(tool)

    choice = body.tool_choice
    parallel = body.parallel_tool_calls
    if isinstance(choice, NamedChoice):
        names = [choice.function.name]
        required = True
        parallel = False
    elif isinstance(choice, AllowedChoice):
        names = list(dict.fromkeys(tool.function.name for tool in choice.allowed_tools.tools))
        required = choice.allowed_tools.mode == "required"
    else:
        names = [] if choice == "none" else list(functions)
        required = choice == "required"

    for name in names:
        if name not in functions:
            raise FieldError(f"tool_choice names {name!r}, which is not among the tools", "tool_choice")
    if required and not names:
        raise FieldError("tool_choice requires a call, but there are no tools to call", "tool_choice")
    return ToolChoice([functions[name] for name in names], required, parallel)


def _to_function(tool: Tool) -> Function:
    function: Function = msgspec.to_builtins(tool.function)
    return function


def _to_message(message: ChatMessage, path: str) -> Message:
    """Returns a message as chat templates expect it, without any key that has no value. An error names `path`."""
    converted: dict[str, Any] = {"role": message.role, **_content_fields(message, path)}
    optional_fields = {
        "name": message.name,
        "reasoning_content": message.reasoning_content or message.reasoning,
        "tool_calls": [
            tool_call(call.id, call.function.name, call.function.arguments) for call in message.tool_calls or ()
        ],
        "tool_call_id": message.tool_call_id,
    }
    for key, value in optional_fields.items():
        if value:
            converted[key] = value
    return converted


def _content_fields(message: ChatMessage, path: str) -> Message:
    if isinstance(message.content, list):
        return join_parts(_read_part(part, f"{path}.content[{index}]") for index, part in enumerate(message.content))
    if message.content is None and message.role != "assistant":
        raise FieldError(f"{path}.content is missing; a {message.role} message needs it", f"{path}.content")
    return {"content": message.content or message.refusal or ""}


def _read_part(part: Part, path: str) -> str | ImageUrl:
    if part.type == "image_url":
        if part.image_url is None:
            raise FieldError(
                f'{path} has no image; expected {{"url": ...}} in its `image_url` field', f"{path}.image_url"
            )
        return ImageUrl(part.image_url if isinstance(part.image_url, str) else part.image_url.url)
    if part.type in _TEXT_PART_TYPES:
        text = part.text
    elif part.type == "refusal":
        text = part.refusal
    else:
        raise FieldError(f"{path} has type {part.type!r:.80}; this server takes text and image_url", f"{path}.type")
    if text is None:
        raise FieldError(f"{path} has no text; expected a string in its `text` field", f"{path}.text")
    return text

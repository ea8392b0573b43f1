"""From OpenAI's messages and tools to a prompt, through the chat template."""

import json
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from engine.config import EngineError
from engine.config.field_errors import FieldError, errors_for_field
from engine.frontend.control_tokens import ChatPrompt
from engine.frontend.tool_parsers.formats import HERMES
from engine.frontend.tool_parsers.tool_choice import tools_as_plain_messages
from engine.server.protocols.openai.bodies import ChatBody, ChatMessage, Part, TokenizeBody, Tool, ToolCall
from engine.server.protocols.served_model import ServedModel


def render(body: ChatBody | TokenizeBody, tools: Sequence[Tool], model: ServedModel, **variables: object) -> ChatPrompt:
    with errors_for_field("messages"):
        template = model.input_processor.chat_template
        knows_developer = "developer" in template.source(tools=bool(tools))
        messages: list[Any] = [
            _message(message, f"messages[{index}]", knows_developer)
            for index, message in enumerate(body.messages or ())
        ]
        variables |= body.chat_template_kwargs
        if body.add_generation_prompt is not None:
            variables["add_generation_prompt"] = body.add_generation_prompt
        if tools:
            variables["tools"] = [{"type": "function", "function": function_of(tool)} for tool in tools]
        conversation = model.input_processor.control_tokens.escape(messages, variables)
        messages, variables = conversation.messages, conversation.variables
        if not template.reads("tools"):  # the tags that this adds count as the template's own
            functions = [tool["function"] for tool in conversation.variables["tools"]] if tools else []
            messages = tools_as_plain_messages(messages, functions, model.tool_format or HERMES)
        if not body.continue_final_message:
            return conversation.prompt(template.render(messages, variables))
        if body.add_generation_prompt:
            raise FieldError("continue_final_message excludes add_generation_prompt", "continue_final_message")
        end = secrets.token_hex(16)  # finds the end of the last message, whatever the template puts after it
        messages[-1] = {**messages[-1], "content": messages[-1]["content"] + end}
        text, found, _ = template.render(messages, variables | {"add_generation_prompt": False}).rpartition(end)
        if not found:
            raise EngineError("the chat template leaves the last message out, so it cannot be continued")
        return conversation.prompt(text)


def function_of(tool: Tool) -> Mapping[str, Any]:
    function: Mapping[str, Any] = msgspec.to_builtins(tool.function)
    return function


def text_of(message: ChatMessage, where: str) -> str:
    if isinstance(message.content, list):
        return "\n".join(_part(part, f"{where}.content[{index}]") for index, part in enumerate(message.content))
    if message.content is None and message.role != "assistant":
        raise FieldError(f"{where}.content is missing; a {message.role} message needs it", f"{where}.content")
    return message.content or message.refusal or ""


def _part(part: Part, where: str) -> str:
    text = {"text": part.text, "input_text": part.text, "output_text": part.text, "refusal": part.refusal}
    if part.type not in text:
        raise FieldError(f"{where} has type {part.type!r:.80}; this server takes text only", f"{where}.type")
    if (found := text[part.type]) is None:
        raise FieldError(f"{where} has no text", f"{where}.text")
    return found


def _message(message: ChatMessage, where: str, knows_developer: bool) -> dict[str, Any]:
    """As templates expect one: what is absent is undefined, and arguments are objects."""
    optional = {
        "name": message.name,
        "reasoning_content": message.reasoning_content or message.reasoning,
        "tool_calls": [_call(call) for call in message.tool_calls or ()],
        "tool_call_id": message.tool_call_id,
    }
    role = "system" if message.role == "developer" and not knows_developer else message.role
    return {"role": role, "content": text_of(message, where), **{key: v for key, v in optional.items() if v}}


def _call(call: ToolCall) -> dict[str, Any]:
    arguments = call.function.arguments or {}
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError):
            arguments = call.function.arguments  # a call that was cut short is part of the conversation too
    return {"id": call.id or "", "type": "function", "function": {"name": call.function.name, "arguments": arguments}}

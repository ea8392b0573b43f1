"""Translates the body of POST /v1/responses into the body of a chat."""

from collections.abc import Sequence

import msgspec

from engine.config.field_errors import FieldError
from engine.server.http.errors import ApiError
from engine.server.protocols.openai import bodies as chat
from engine.server.protocols.openai.parsing import convert
from engine.server.protocols.responses import ids
from engine.server.protocols.responses.bodies import (
    FunctionCallItem,
    FunctionCallOutputItem,
    Item,
    ItemReference,
    MessageItem,
    ReasoningItem,
    ResponsesAllowedChoice,
    ResponsesBody,
    ResponsesNamedChoice,
    ResponsesTool,
    TextOptions,
)
from engine.server.protocols.responses.store import ResponseStore, not_stored_message
from engine.server.protocols.shared_fields import shared_fields

# The field of this API that each field of a chat's body comes from, for errors.
FIELD_NAMES = {
    "messages": "input",
    "max_tokens": "max_output_tokens",
    "reasoning_effort": "reasoning.effort",
    "response_format": "text.format",
}

_ITEM_TYPES = "message, function_call, function_call_output, reasoning and item_reference"
_TEXT_PART_TYPES = ("input_text", "output_text", "reasoning_text", "text", "refusal")
_SYSTEM_ROLES = ("system", "developer")
_MAX_REFERENCED_BYTES = 64 << 20  # a short body could otherwise refer to one long item very many times


def earlier_items(body: ResponsesBody, store: ResponseStore) -> list[Item]:
    """Returns the conversation up to the end of the previous response, if the body names one."""
    if body.previous_response_id is None:
        return []
    stored = store.get(body.previous_response_id)
    if stored is None:
        message = not_stored_message(body.previous_response_id)
        raise ApiError(400, message, param="previous_response_id", code="previous_response_not_found")
    return msgspec.json.decode(stored.conversation, type=list[Item])


def input_items(body: ResponsesBody, store: ResponseStore) -> list[Item]:
    """Returns the body's own items, with each reference replaced by the stored item that it names."""
    if isinstance(body.input, str):
        return [{"role": "user", "content": body.input}]
    items = []
    referenced_bytes = 0
    for index, item in enumerate(body.input):
        if ids.is_item_reference(item):
            path = f"input[{index}]"
            item, num_bytes = _stored_item(convert(item, ItemReference, path).id, store, path)
            referenced_bytes += num_bytes
            if referenced_bytes > _MAX_REFERENCED_BYTES:
                raise FieldError(f"the input refers to over {_MAX_REFERENCED_BYTES} bytes of responses", "input")
        items.append(item)
    return items


def to_chat_body(body: ResponsesBody, earlier: Sequence[Item], items: Sequence[Item]) -> chat.ChatBody:
    if not earlier and not items:
        raise FieldError("input is empty; expected text or a list of items", "input")
    messages: list[chat.ChatMessage] = []
    if body.instructions:  # the instructions of earlier responses do not carry over
        messages.append(chat.ChatMessage("system", body.instructions))
    for item in earlier:
        _add_item(messages, item, "previous_response_id")
    for index, item in enumerate(items):
        _add_item(messages, item, f"input[{index}]")
    if not messages:
        raise FieldError("input has no message", "input")
    return chat.ChatBody(
        **shared_fields(body),
        messages=messages,
        max_tokens=body.max_output_tokens,
        tools=[_to_tool(tool, f"tools[{index}]") for index, tool in enumerate(body.tools)],
        tool_choice=_to_tool_choice(body),
        parallel_tool_calls=body.parallel_tool_calls,
        response_format=_to_response_format(body.text),
        reasoning_effort=body.reasoning.effort if body.reasoning else None,
    )


def _stored_item(item_id: str, store: ResponseStore, path: str) -> tuple[Item, int]:
    """Returns an output item, and the size of the response that it was read from."""
    stored = store.get(ids.response_id_of(item_id) or "")
    if stored:
        for item in msgspec.json.decode(stored.response)["output"]:
            if item["id"] == item_id:
                return item, len(stored.response)
    raise ApiError(404, not_stored_message(item_id), param=f"{path}.id")


def _add_item(messages: list[chat.ChatMessage], item: Item, path: str) -> None:
    """The reasoning, the text and the calls of one turn are separate items, but one message for a chat template."""
    item_type = item.get("type") or "message"
    if item_type == "message":
        _add_message(messages, convert(item, MessageItem, path), path)
    elif item_type == "reasoning":
        reasoning = _text(convert(item, ReasoningItem, path).content or "", f"{path}.content")
        if reasoning:
            messages.append(chat.ChatMessage("assistant", reasoning_content=reasoning))
    elif item_type == "function_call":
        call = convert(item, FunctionCallItem, path)
        turn = _assistant_turn(messages)
        turn.tool_calls = turn.tool_calls or []
        turn.tool_calls.append(chat.ToolCall(id=call.call_id, function=chat.CalledFunction(call.name, call.arguments)))
    elif item_type == "function_call_output":
        result = convert(item, FunctionCallOutputItem, path)
        messages.append(chat.ChatMessage("tool", _text(result.output, f"{path}.output"), tool_call_id=result.call_id))
    else:
        raise FieldError(f"{path} has type {item_type!r:.80}; this server takes {_ITEM_TYPES}", f"{path}.type")


def _add_message(messages: list[chat.ChatMessage], item: MessageItem, path: str) -> None:
    if item.role == "user" and isinstance(item.content, list) and item.content:
        parts = [_user_part(part, f"{path}.content[{index}]") for index, part in enumerate(item.content)]
        messages.append(chat.ChatMessage("user", parts))
        return
    text = _text(item.content, f"{path}.content")
    if item.role == "assistant":
        _append_text(_assistant_turn(messages), text)
    elif item.role in _SYSTEM_ROLES and len(messages) == 1 and messages[0].role in _SYSTEM_ROLES:
        _append_text(messages[0], text)  # many templates take only one system message
    else:
        messages.append(chat.ChatMessage(item.role, text))


def _assistant_turn(messages: list[chat.ChatMessage]) -> chat.ChatMessage:
    """Returns the last message, after adding an empty one if the last is not the assistant's."""
    if not messages or messages[-1].role != "assistant":
        messages.append(chat.ChatMessage("assistant"))
    return messages[-1]


def _append_text(message: chat.ChatMessage, text: str) -> None:
    """The parts of a chat's message are joined with line breaks."""
    if not isinstance(message.content, list):
        message.content = [chat.Part("text", message.content)] if message.content else []
    if text:
        message.content.append(chat.Part("text", text))


def _text(content: str | list[chat.Part], path: str) -> str:
    if isinstance(content, str):
        return content
    return "\n".join(_part_text(part, f"{path}[{index}]") for index, part in enumerate(content))


def _user_part(part: chat.Part, path: str) -> chat.Part:
    if part.type == "input_image" and part.image_url:
        return chat.Part("image_url", image_url=part.image_url)
    return chat.Part("text", _part_text(part, path))


def _part_text(part: chat.Part, path: str) -> str:
    text = part.refusal if part.type == "refusal" else part.text
    if part.type not in _TEXT_PART_TYPES or text is None:
        raise FieldError(f"{path} has type {part.type!r:.80} and no text that this route can take", f"{path}.type")
    return text


def _to_tool(tool: ResponsesTool, path: str) -> chat.Tool:
    if tool.type != "function":
        raise FieldError(f"{path} has type {tool.type!r:.80}; this server has only function tools", f"{path}.type")
    if tool.name is None:
        raise FieldError(f"{path} has no name; on this route, a function's fields stand beside `type`", f"{path}.name")
    return chat.Tool(function=chat.Function(tool.name, tool.description, tool.parameters, tool.strict))


def _to_tool_choice(body: ResponsesBody) -> chat.ToolChoiceField:
    choice = body.tool_choice
    if isinstance(choice, ResponsesNamedChoice):
        return chat.NamedChoice(function=chat.Function(choice.name))
    if isinstance(choice, ResponsesAllowedChoice):
        tools = [chat.Tool(function=chat.Function(tool.name)) for tool in choice.tools]
        return chat.AllowedChoice(allowed_tools=chat.AllowedTools(mode=choice.mode, tools=tools))
    return choice


def _to_response_format(text: TextOptions | None) -> chat.ResponseFormat | None:
    if text is None or text.format is None:
        return None
    if text.format.type != "json_schema":
        return chat.ResponseFormat(type=text.format.type)
    if text.format.schema is None:
        raise FieldError("text.format has the type json_schema, but no schema", "text.format.schema")
    named_schema = chat.NamedSchema(schema=text.format.schema, strict=text.format.strict)
    return chat.ResponseFormat(type="json_schema", json_schema=named_schema)

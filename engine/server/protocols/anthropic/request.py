"""Translates the body of a request to Anthropic's API into the body of a chat."""

from typing import Any

from engine.config.field_errors import FieldError
from engine.frontend.reasoning_effort import thinking_switches
from engine.server.protocols.anthropic.bodies import AnthropicTool, AnthropicToolChoice, ContentBlock, CountTokensBody
from engine.server.protocols.openai import bodies as chat
from engine.server.protocols.served_model import ServedModel
from engine.server.protocols.shared_fields import shared_fields

# The field of this API that each field of a chat's body comes from, for errors.
FIELD_NAMES = {"stop": "stop_sequences", "response_format": "output_config.format"}

_BLOCK_TYPES_OF_ROLE = {
    "system": ("text",),
    "user": ("text", "image", "tool_result"),
    "assistant": ("text", "thinking", "redacted_thinking", "tool_use"),
}


def to_chat_body(body: CountTokensBody, model: ServedModel) -> chat.ChatBody:
    messages = _to_messages(body)
    last = messages[-1]
    choice = body.tool_choice or AnthropicToolChoice(type="auto")
    response_format = None
    if body.output_config and body.output_config.format:
        schema = chat.NamedSchema(schema=body.output_config.format.schema, strict=True)
        response_format = chat.ResponseFormat(type="json_schema", json_schema=schema)
    return chat.ChatBody(
        **shared_fields(body) | _thinking_fields(body, model),
        messages=messages,
        continue_final_message=last.role == "assistant" and not last.tool_calls,  # Anthropic calls this a prefill
        tools=[_to_tool(tool, f"tools[{index}]") for index, tool in enumerate(body.tools)],
        tool_choice=_to_tool_choice(choice),
        parallel_tool_calls=not choice.disable_parallel_tool_use,
        response_format=response_format,
    )


def wants_thinking(body: CountTokensBody) -> bool:
    return body.thinking is not None and body.thinking.type != "disabled"


def _thinking_fields(body: CountTokensBody, model: ServedModel) -> dict[str, Any]:
    """Without `thinking`, a model's reasoning is switched off if its template can do that, but is not cut short."""
    if model.chat_processor.reasoning_tags is None:
        return {}
    switches = thinking_switches(model.input_processor.chat_template, on=wants_thinking(body))
    fields: dict[str, Any] = {"chat_template_kwargs": switches | body.chat_template_kwargs}
    if body.output_config:
        fields["reasoning_effort"] = body.output_config.effort
    if body.thinking and body.thinking.type == "disabled":
        fields["thinking_token_budget"] = 0
    elif body.thinking and body.thinking.budget_tokens is not None:
        fields["thinking_token_budget"] = body.thinking.budget_tokens
    return fields


def _to_messages(body: CountTokensBody) -> list[chat.ChatMessage]:
    messages: list[chat.ChatMessage] = []
    if body.system:
        _add_turn(messages, "system", body.system, "system")
    for index, message in enumerate(body.messages):
        _add_turn(messages, message.role, message.content, f"messages[{index}].content")
    return messages


def _add_turn(messages: list[chat.ChatMessage], role: Any, content: str | list[ContentBlock], path: str) -> None:
    """Each tool result becomes a message of its own. Neighbouring turns of one role become one message."""
    blocks = [ContentBlock("text", content)] if isinstance(content, str) else content
    if not blocks:
        raise FieldError(f"{path} is empty; expected text, or at least one block", path)
    for index, block in enumerate(blocks):
        block_path = f"{path}[{index}]"
        if block.type not in _BLOCK_TYPES_OF_ROLE[role]:
            expected = ", ".join(_BLOCK_TYPES_OF_ROLE[role])
            raise FieldError(f"{block_path} has type {block.type!r:.80}; here this server takes {expected}", block_path)
        if block.type == "tool_result":
            messages.append(_to_tool_message(block, block_path))
            continue
        if not messages or messages[-1].role != role:
            messages.append(chat.ChatMessage(role, content=[], tool_calls=[]))
        _add_block(messages[-1], block, block_path)


def _add_block(message: chat.ChatMessage, block: ContentBlock, path: str) -> None:
    assert isinstance(message.content, list) and message.tool_calls is not None, "_add_turn has made the message"
    if block.type == "text":
        message.content.append(chat.Part("text", _required(block.text, f"{path}.text")))
    elif block.type == "image":
        message.content.append(chat.Part("image_url", image_url=_image_url(block.source, path)))
    elif block.type == "thinking":
        message.reasoning_content = (message.reasoning_content or "") + _required(block.thinking, f"{path}.thinking")
    elif block.type == "tool_use":
        function = chat.CalledFunction(_required(block.name, f"{path}.name"), block.input or {})
        message.tool_calls.append(chat.ToolCall(id=_required(block.id, f"{path}.id"), function=function))


def _image_url(source: object, path: str) -> str:
    match source:
        case {"type": "base64", "data": str(data)}:
            return f"data:;base64,{data}"  # the image's own header says which format it has
        case {"type": "url", "url": str(url)}:
            return url
    raise FieldError(f"{path} has no image; expected a source of the type base64 or url", path)


def _to_tool_message(block: ContentBlock, path: str) -> chat.ChatMessage:
    texts = [block.content] if isinstance(block.content, str) else []
    for index, part in enumerate(block.content if isinstance(block.content, list) else ()):
        part_path = f"{path}.content[{index}]"
        if part.type != "text":
            raise FieldError(f"{part_path} has type {part.type!r:.80}; a tool's result must be text", part_path)
        texts.append(_required(part.text, f"{part_path}.text"))
    text = "\n".join(texts)
    if block.is_error:  # chat templates have no flag for this
        text = f"Error: {text}"
    return chat.ChatMessage("tool", text, tool_call_id=_required(block.tool_use_id, f"{path}.tool_use_id"))


def _to_tool(tool: AnthropicTool, path: str) -> chat.Tool:
    if tool.type not in (None, "custom"):
        message = f"{path} has type {tool.type!r:.80}; this server takes only tools that have an input_schema"
        raise FieldError(message, path)
    if tool.input_schema is None:
        raise FieldError(f"{path}.input_schema is missing", path)
    return chat.Tool(function=chat.Function(tool.name, tool.description, tool.input_schema, tool.strict))


def _to_tool_choice(choice: AnthropicToolChoice) -> chat.ToolChoiceField:
    if choice.type == "tool":
        return chat.NamedChoice(function=chat.Function(_required(choice.name, "tool_choice.name")))
    return "required" if choice.type == "any" else choice.type


def _required(value: str | None, path: str) -> str:
    if value is None:
        raise FieldError(f"{path} is missing; expected a string", path)
    return value

"""Gives tools to a model whose chat template knows nothing of them, by writing them into the messages' content."""

import json
from collections.abc import Sequence

from engine.frontend.chat_template import Message
from engine.frontend.tool_parsers.tool_call_format import ToolCallFormat
from engine.frontend.tool_parsers.tool_choice import Function


def tools_as_plain_messages(
    messages: Sequence[Message], functions: Sequence[Function], tool_format: ToolCallFormat
) -> list[Message]:
    """Returns the conversation with the functions in its system message, and earlier calls and results as content."""
    plain_messages = [_as_plain_message(message, tool_format) for message in messages]
    if not functions:
        return plain_messages

    function_list = "\n".join(json.dumps(function, ensure_ascii=False) for function in functions)
    example = tool_format.format_call("function_name", '{"parameter": "value"}')
    system_prompt = f"You can call these functions:\n{function_list}\n\nTo call one, reply in this form:\n{example}"
    if plain_messages and plain_messages[0]["role"] == "system":
        system_message = plain_messages.pop(0)
        system_prompt = f"{system_message['content']}\n\n{system_prompt}"
    return [{"role": "system", "content": system_prompt}, *plain_messages]


def _as_plain_message(message: Message, tool_format: ToolCallFormat) -> Message:
    if message["role"] == "tool":
        return {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}

    plain_message = dict(message)
    calls = []
    for call in plain_message.pop("tool_calls", ()):
        function = call["function"]
        arguments = json.dumps(function["arguments"], ensure_ascii=False)
        calls.append(tool_format.format_call(function["name"], arguments))
    parts = [message["content"], tool_format.separator.join(calls)]
    plain_message["content"] = "\n".join(part for part in parts if part)
    return plain_message

"""Puts a conversation's tools, earlier calls and results into a form that its chat template can render.

This runs after the users' text has been escaped, so the tags that it adds count as the template's own.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from engine.frontend.chat_template import Message
from engine.frontend.tool_parsers.harmony import HARMONY
from engine.frontend.tool_parsers.template_support import TemplateSupport
from engine.frontend.tool_parsers.tool_call_format import ToolCallFormat
from engine.frontend.tool_parsers.tool_choice import Function


def adapt_to_template(
    messages: Sequence[Message], functions: Sequence[Function], tool_format: ToolCallFormat, support: TemplateSupport
) -> list[Message]:
    """What the template cannot write itself is written into the messages' content, in `tool_format`."""
    adapted = _with_rewritten_ids(messages, tool_format)
    if not support.takes_parallel_calls:
        adapted = _with_one_call_per_message(adapted)
    if tool_format is HARMONY:
        adapted = [_with_reasoning_as_thinking(message) for message in adapted]
    adapted = [_adapt_message(message, tool_format, support) for message in adapted]
    if functions and not support.describes_tools:
        return _with_functions_in_system_message(adapted, functions, tool_format)
    return adapted


def with_all_fields(function: Function) -> Function:
    """Returns the function with empty values for the fields that the APIs let a client leave out."""
    description = function.get("description") or ""
    parameters = function.get("parameters") or {"type": "object", "properties": {}}
    return {**function, "description": description, "parameters": parameters}


def _with_rewritten_ids(messages: Sequence[Message], tool_format: ToolCallFormat) -> list[Message]:
    rewrite = tool_format.rewrite_call_id
    if rewrite is None:
        return list(messages)
    rewritten = []
    new_ids: dict[str, str] = {}
    num_calls = 0
    for message in messages:
        if message.get("tool_calls"):
            calls = []
            for call in message["tool_calls"]:
                new_ids[call["id"]] = rewrite(call["id"], call["function"]["name"], num_calls)
                calls.append({**call, "id": new_ids[call["id"]]})
                num_calls += 1
            message = {**message, "tool_calls": calls}
        elif message["role"] == "tool" and message.get("tool_call_id", "") in new_ids:
            message = {**message, "tool_call_id": new_ids[message.get("tool_call_id", "")]}
        rewritten.append(message)
    return rewritten


def _with_one_call_per_message(messages: Sequence[Message]) -> list[Message]:
    """Turns parallel calls into a series of calls, each followed by its own result."""
    serial: list[Message] = []
    position = 0
    while position < len(messages):
        message = messages[position]
        position += 1
        calls = message.get("tool_calls") or ()
        if len(calls) < 2:
            serial.append(message)
            continue

        results_by_id: dict[object, list[Message]] = {}
        while position < len(messages) and messages[position]["role"] == "tool":
            results_by_id.setdefault(messages[position].get("tool_call_id", ""), []).append(messages[position])
            position += 1
        for call in calls:
            serial.append({**message, "tool_calls": [call]})
            if results_by_id.get(call["id"]):
                serial.append(results_by_id[call["id"]].pop(0))
            message = {"role": "assistant", "content": ""}  # only the first call keeps the message's text
        for unmatched_results in results_by_id.values():
            serial += unmatched_results
    return serial


def _with_reasoning_as_thinking(message: Message) -> Message:
    """gpt-oss's template reads `thinking`. Beside a call it takes either that or `content`, and writes them alike."""
    if not message.get("reasoning_content"):
        return message
    if not message.get("tool_calls"):
        return {**message, "thinking": message["reasoning_content"]}
    texts = [message["reasoning_content"], message["content"]]
    return {**message, "thinking": "\n".join(text for text in texts if text), "content": ""}


def _adapt_message(message: Message, tool_format: ToolCallFormat, support: TemplateSupport) -> Message:
    if message["role"] == "tool" and not (support.describes_tools or support.writes_calls):
        return {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}
    calls = message.get("tool_calls")
    if not calls:
        return message

    adapted: dict[str, Any] = dict(message)
    if not support.writes_calls:
        del adapted["tool_calls"]
        calls_text = tool_format.format_calls([(call["function"]["name"], _arguments_text(call)) for call in calls])
        adapted["content"] = f"{message['content']}\n{calls_text}" if message["content"] else calls_text
        return adapted

    if not message["content"] or not support.takes_content_beside_calls:
        adapted["content"] = support.empty_content
    if support.takes_arguments_as_text:
        adapted["tool_calls"] = [
            {**call, "function": {**call["function"], "arguments": _arguments_text(call)}} for call in calls
        ]
    elif not support.takes_malformed_arguments:
        adapted["tool_calls"] = [_without_malformed_arguments(call) for call in calls]
    return adapted


def _without_malformed_arguments(call: Message) -> Message:
    """A call that was cut short stays in an agent's history, so refusing it would fail every later request."""
    if isinstance(call["function"]["arguments"], Mapping):
        return call
    return {**call, "function": {**call["function"], "arguments": {}}}


def _arguments_text(call: Message) -> str:
    arguments = call["function"]["arguments"]
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)


def _with_functions_in_system_message(
    messages: list[Message], functions: Sequence[Function], tool_format: ToolCallFormat
) -> list[Message]:
    function_list = "\n".join(json.dumps(function, ensure_ascii=False) for function in functions)
    example = tool_format.format_calls([("function_name", '{"parameter": "value"}')])
    system_prompt = f"You can call these functions:\n{function_list}\n\nTo call one, reply in this form:\n{example}"
    if messages[0]["role"] == "system":
        system_prompt = f"{messages[0]['content']}\n\n{system_prompt}"
        messages = messages[1:]
    return [{"role": "system", "content": system_prompt}, *messages]

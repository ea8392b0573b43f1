"""Anthropic's API over HTTP. The same request to /v1/chat/completions says what the reply must be.

test_outside_tools.py runs Anthropic's own client.
"""

import json
from contextlib import closing
from itertools import groupby

import pytest

from engine.frontend.events import ChoiceUpdate, Finish, PromptUpdate, ToolCallDelta, Usage
from engine.server.protocols.anthropic.adapter import MessagesAdapter
from engine.server.protocols.anthropic.bodies import MessagesBody
from engine.server.protocols.openai.parsing import convert
from engine.server.protocols.served_model import ServedModel
from tests.engine.frontend.test_tool_formats import chat_processor
from tests.engine.server.running import CHAT, HELLO, MESSAGES, answer_of, serve

SCHEMA = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Rome"]}}, "required": ["city"]}
WEATHER = {"name": "weather", "input_schema": SCHEMA, "cache_control": {"type": "ephemeral"}}
THINKING = {"thinking": {"type": "enabled", "budget_tokens": 5}}
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}


def ask(server, path=MESSAGES, **fields):
    return server.ask(path, {"model": "model", "messages": HELLO, "max_tokens": 30, "seed": 1} | fields)


def test_a_message_has_the_thinking_the_text_and_the_usage_of_a_chat(thinker):
    system = [{"role": "system", "content": "Be brief."}]
    expected = ask(thinker, CHAT, messages=system + HELLO, thinking_token_budget=5).json
    answer = ask(thinker, system=[{"type": "text", "text": "Be brief."}], metadata={"user_id": "u"}, **THINKING)
    message, expected_message = answer.json, expected["choices"][0]["message"]
    thinking, text = message["content"]
    assert (thinking["thinking"], text["text"]) == (expected_message["reasoning_content"], expected_message["content"])
    assert (message["stop_reason"], message["id"]) == ("max_tokens", f"msg_{answer.headers['request-id']}")
    usage = message["usage"]
    assert usage["input_tokens"] + usage["cache_read_input_tokens"] == expected["usage"]["prompt_tokens"]
    assert usage["cache_read_input_tokens"] > 0 and usage["output_tokens"] == 30 and thinking["signature"]


def test_without_thinking_the_first_block_is_the_answer(thinker):
    expected = ask(thinker, CHAT, **NO_THINKING).json["choices"][0]["message"]["content"]
    for fields in {}, {"thinking": {"type": "disabled"}}:
        assert ask(thinker, **fields).json["content"] == [{"type": "text", "text": expected}]
    reasons_anyway = ask(thinker, chat_template_kwargs={"enable_thinking": True}, thinking_token_budget=5)
    assert [block["type"] for block in reasons_anyway.json["content"]] == ["text"]
    omitted = ask(thinker, thinking={"type": "adaptive", "display": "omitted"})
    assert [block["thinking"] for block in omitted.json["content"]] == [""]


def test_a_stream_has_its_events_in_order_and_adds_up_to_the_whole_message(thinker):
    fields = {"tools": [WEATHER], "tool_choice": {"type": "tool", "name": "weather"}, "max_tokens": 200, **THINKING}
    events = ask(thinker, stream=True, **fields).named_events
    assert [name for name, _ in groupby(event.get("delta", {}).get("type", event["type"]) for event in events)] == [
        *("message_start", "content_block_start", "thinking_delta", "signature_delta", "content_block_stop"),
        *("content_block_start", "input_json_delta", "content_block_stop", "message_delta", "message_stop"),
    ]
    whole = ask(thinker, **fields).json
    deltas = [event["delta"] for event in events if event["type"] == "content_block_delta"]
    assert "".join(delta.get("thinking", "") for delta in deltas) == whole["content"][0]["thinking"]
    assert json.loads("".join(delta.get("partial_json", "") for delta in deltas)) == whole["content"][1]["input"]
    assert events[-2]["delta"]["stop_reason"] == whole["stop_reason"] == "tool_use"
    assert events[-2]["usage"]["output_tokens"] == whole["usage"]["output_tokens"]


def test_blocks_give_the_prompt_that_the_same_chat_does(thinker):
    called = [
        {"type": "thinking", "thinking": "Hm.", "signature": "s"},
        {"type": "text", "text": "Wait."},
        {"type": "tool_use", "id": "toolu_1", "name": "weather", "input": {"city": "Oslo"}},
    ]
    result = {"type": "tool_result", "tool_use_id": "toolu_1", "content": [{"type": "text", "text": "Down"}]}
    answered = [result | {"is_error": True}, {"type": "text", "text": "So?"}]
    messages = [*HELLO, *HELLO, {"role": "assistant", "content": called}, {"role": "user", "content": answered}]
    call = {"id": "toolu_1", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    chat_messages = [
        {"role": "user", "content": "Hello\nHello"},
        {"role": "assistant", "content": "Wait.", "reasoning_content": "Hm.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "toolu_1", "content": "Error: Down"},
        {"role": "user", "content": "So?"},
    ]
    chat_tools = [{"function": {"name": "weather", "parameters": SCHEMA}}]
    expected = ask(thinker, CHAT, messages=chat_messages, tools=chat_tools, **NO_THINKING).json
    message = ask(thinker, messages=messages, tools=[WEATHER]).json
    assert message["content"][0]["text"] == expected["choices"][0]["message"]["content"]
    assert message["usage"]["input_tokens"] <= 16  # all of the chat's full pages were found in the prefix cache
    counted = thinker.ask(f"{MESSAGES}/count_tokens?beta=true", {"messages": messages, "tools": [WEATHER]})
    assert counted.json == {"input_tokens": expected["usage"]["prompt_tokens"]}


def test_each_way_to_end_has_its_stop_reason(thinker):
    output_config = {"format": {"type": "json_schema", "schema": {"const": {"city": "Oslo"}}}}

    def ending(**fields):
        message = ask(thinker, output_config=output_config, thinking={"type": "disabled"}, max_tokens=99, **fields).json
        return message["content"][0]["text"], message["stop_reason"], message["stop_sequence"]

    assert ending() == ('{"city":"Oslo"}', "end_turn", None)
    assert ending(stop_sequences=["Os"]) == ('{"city":"', "stop_sequence", "Os")
    assert ending(messages=[*HELLO, {"role": "assistant", "content": '{"city": '}]) == ('"Oslo"}', "end_turn", None)
    nearly_full = [{"role": "user", "content": "x" * (4096 - len("[user][assistant]") - 2)}]
    assert ending(messages=nearly_full)[1] == "model_context_window_exceeded"


@pytest.mark.parametrize(
    ("stop", "chat_reason", "stop_reason", "arguments"),
    [("Os", "stop", "stop_sequence", {}), ("</tool_call>", "tool_calls", "tool_use", {"city": "Oslo"})],
)
def test_a_call_that_a_stop_string_cuts_short_is_not_offered_to_be_run(
    thinker, stop, chat_reason, stop_reason, arguments
):
    schema = SCHEMA | {"properties": {"city": {"const": "Oslo"}}}
    fields = {"max_tokens": 200, "thinking_token_budget": 0}
    tools = [{"name": "weather", "input_schema": schema}]
    message = ask(thinker, tools=tools, tool_choice={"type": "any"}, stop_sequences=[stop], **fields).json
    assert (message["stop_reason"], message["content"][0]["input"]) == (stop_reason, arguments)
    tools = [{"function": {"name": "weather", "parameters": schema}}]
    chat = ask(thinker, CHAT, tools=tools, tool_choice="required", stop=stop, **fields).json
    assert chat["choices"][0]["finish_reason"] == chat_reason


@pytest.mark.parametrize(("reason", "expected"), [("tool_calls", {"INVALID_JSON": "{city: Oslo}"}), ("length", {})])
def test_arguments_that_are_not_json_never_pass_for_a_call_without_arguments(reason, expected):
    processor = chat_processor("{{ messages[0].content }}")
    model = ServedModel(("model",), {}, 0, processor.input_processor, processor)
    adapter = MessagesAdapter(convert({"messages": HELLO, "max_tokens": 9}, MessagesBody), model, "id")
    events = [ToolCallDelta(0, "id", "weather", "{city: Oslo}"), Finish(reason, None)]
    message = adapter.write_response([PromptUpdate(0, None, [ChoiceUpdate(0, [], None, events)], Usage(1, 0, 9))])
    assert json.loads(message)["content"][0]["input"] == expected


IMAGE = {"type": "image", "source": {}}


@pytest.mark.parametrize(
    ("fields", "status", "error_type", "message"),
    [
        ({"max_tokens": None}, 400, "invalid_request_error", "max_tokens"),
        ({"messages": [{"role": "user", "content": [IMAGE]}]}, 400, "invalid_request_error", "messages[0].content[0]"),
        ({"messages": [{"role": "user", "content": []}]}, 400, "invalid_request_error", "is empty"),
        ({"messages": [{"role": "user", "content": [{"type": "text"}]}]}, 400, "invalid_request_error", ".text is"),
        ({"tools": [{"type": "web_search_20250305", "name": "s"}]}, 400, "invalid_request_error", "tools[0] has type"),
        ({"tool_choice": {"type": "any"}}, 400, "invalid_request_error", "no tools to call"),
        ({"container": "c"}, 400, "invalid_request_error", "container is not supported"),
        ({"model": "claude"}, 404, "not_found_error", "this server has model"),
    ],
)
def test_an_error_has_anthropics_shape(thinker, fields, status, error_type, message):
    answer = ask(thinker, **fields)
    body = answer.json
    assert (answer.status, body["type"], body["error"]["type"]) == (status, "error", error_type)
    assert message in body["error"]["message"] and body["request_id"] == answer.headers["request-id"]


def test_the_key_may_come_in_anthropics_header(thinker):
    body = {"messages": HELLO, "max_tokens": 1}
    assert thinker.ask(MESSAGES, body, authorization="", x_api_key="secret").status == 200
    refused = thinker.ask(MESSAGES, body, authorization="", x_api_key="wrong")
    assert (refused.status, refused.json["error"]["type"]) == (401, "authentication_error")


@pytest.mark.full
def test_a_stream_that_fails_ends_with_an_error_event(tiny_model):
    endless = {"format": {"type": "json_schema", "schema": {"type": "string", "minLength": 30000}}}
    body = {"messages": HELLO, "max_tokens": 30000, "stream": True, "output_config": endless}
    with serve(tiny_model) as server, closing(server.send(MESSAGES, body)) as connection:
        response = connection.getresponse()
        server.children[0].kill()
        first, *_, last = answer_of(response).named_events
    assert (first["type"], last["type"], last["error"]["type"]) == ("message_start", "error", "overloaded_error")

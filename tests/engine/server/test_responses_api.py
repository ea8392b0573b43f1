"""/v1/responses, through OpenAI's client. The same request to /v1/chat/completions says what the reply must be."""

import json
from contextlib import closing
from itertools import groupby
from typing import Literal

import openai
import pydantic
import pytest

from tests.engine.server.running import CHAT, HELLO, MESSAGES, RESPONSES, answer_of, eventually, route, serve

PARAMETERS = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Rome"]}}, "required": ["city"]}
WEATHER = {"type": "function", "name": "weather", "parameters": PARAMETERS, "strict": True}
CHAT_TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": PARAMETERS, "strict": True}}]
FORCED = {"tools": [WEATHER], "tool_choice": {"type": "function", "name": "weather"}}
ENDLESS = {"type": "json_schema", "schema": {"type": "string", "minLength": 30000}}
REPEATABLE = {"seed": 1, "thinking_token_budget": 5}


def chat_reply(server, messages, **fields):
    return server.ask(CHAT, {"messages": messages, "max_tokens": 30, **REPEATABLE, **fields}).json


def create(server, **fields):
    return server.client.responses.create(
        **{"model": "model", "max_output_tokens": 30, "extra_body": REPEATABLE} | fields
    )


def test_a_response_has_the_reasoning_the_text_and_the_usage_of_a_chat(thinker):
    expected = chat_reply(thinker, [{"role": "system", "content": "Be brief."}, *HELLO])
    message = expected["choices"][0]["message"]
    response = create(thinker, instructions="Be brief.", input="Hello", metadata={"a": "b"})
    reasoning, answer = response.output
    assert (reasoning.content[0].text, response.output_text) == (message["reasoning_content"], message["content"])
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (reasoning.status, answer.status, response.metadata) == ("completed", "incomplete", {"a": "b"})
    assert (response.usage.input_tokens, response.usage.output_tokens) == (expected["usage"]["prompt_tokens"], 30)
    assert response.usage.output_tokens_details.reasoning_tokens == 5 + len("</think>")


def test_a_stream_has_its_events_in_order_and_adds_up_to_the_whole_response(thinker):
    body = {"input": "Hello", **REPEATABLE, **FORCED}
    events = thinker.ask(RESPONSES, body | {"stream": True}).named_events
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert [name.removeprefix("response.") for name, _ in groupby(event["type"] for event in events)] == [
        *("created", "in_progress", "output_item.added", "content_part.added", "reasoning_text.delta"),
        *("reasoning_text.done", "content_part.done", "output_item.done", "output_item.added"),
        *("function_call_arguments.delta", "function_call_arguments.done", "output_item.done", "completed"),
    ]
    final = events[-1]["response"]
    assert final["output"] == [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert final == thinker.ask(f"{RESPONSES}/{final['id']}").json and events[0]["response"]["output"] == []
    arguments = "".join(event["delta"] for event in events if event["type"].endswith("arguments.delta"))
    assert arguments == final["output"][1]["arguments"] == thinker.ask(RESPONSES, body).json["output"][1]["arguments"]


class Trip(pydantic.BaseModel):
    city: Literal["Oslo", "Rome"]


def test_the_clients_stream_helper_parses_a_typed_answer(thinker):
    with thinker.client.responses.stream(model="model", input="Hi", text_format=Trip, extra_body=REPEATABLE) as stream:
        snapshots = [event.snapshot for event in stream if event.type == "response.output_text.delta"]
        response = stream.get_final_response()
    assert response.status == "completed" and response.output_parsed == Trip.model_validate_json(snapshots[-1])


@pytest.mark.parametrize("way", ["previous_response_id", "items", "references"])
def test_a_tools_result_continues_the_conversation(thinker, way):
    first = create(thinker, input="Hello", instructions="Only for now.", max_output_tokens=200, **FORCED)
    reasoning, call = first.output
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Rain"}
    follow_ups = {
        "previous_response_id": {"previous_response_id": first.id, "input": [result]},
        "items": {"input": [*HELLO, reasoning, call, result]},
        "references": {"input": [*HELLO, {"type": "item_reference", "id": reasoning.id}, {"id": call.id}, result]},
    }
    second = create(thinker, tools=[WEATHER | {"strict": False}], **follow_ups[way])

    tool_call = {"id": call.call_id, "function": {"name": "weather", "arguments": call.arguments}}
    called = {"role": "assistant", "reasoning_content": reasoning.content[0].text, "tool_calls": [tool_call]}
    messages = [*HELLO, called, {"role": "tool", "tool_call_id": call.call_id, "content": "Rain"}]
    tools = [{"function": CHAT_TOOLS[0]["function"] | {"strict": False}}]
    expected = chat_reply(thinker, messages, tools=tools, logprobs=True)
    assert second.usage.input_tokens == expected["usage"]["prompt_tokens"]
    assert second.output_text == expected["choices"][0]["message"]["content"]


def test_the_store_forgets_what_is_deleted_not_stored_or_least_recently_used(thinker):
    responses = thinker.client.responses

    def is_stored(response):
        return thinker.ask(f"{RESPONSES}/{response.id}").status == 200

    deleted = create(thinker, input="Hello")
    child = create(thinker, input="Again", previous_response_id=deleted.id)
    responses.delete(deleted.id)
    assert not is_stored(deleted) and not is_stored(create(thinker, input="Hello", store=False))
    assert create(thinker, input="More", previous_response_id=child.id).usage.input_tokens > child.usage.input_tokens
    with pytest.raises(openai.BadRequestError) as error:
        create(thinker, input="Again", previous_response_id=deleted.id)
    assert (error.value.code, error.value.param) == ("previous_response_not_found", "previous_response_id")

    used, unused = (create(thinker, input="Hello", metadata={"padding": "x" * 40_000}) for _ in range(2))
    assert responses.retrieve(used.id).output_text == used.output_text
    newest = create(thinker, input="Hello", metadata={"padding": "x" * 40_000})
    too_large = create(thinker, input="Hello", metadata={"padding": "x" * 100_000})
    assert [is_stored(response) for response in (used, unused, newest, too_large)] == [True, False, True, False]
    assert (newest.to_dict()["store"], too_large.to_dict()["store"]) == (True, False)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"input": []}, "input"),
        ({"input": "x" * 5000}, "input"),
        ({"input": [{"type": "reasoning", "summary": []}]}, "input"),
        ({"input": [{"type": "web_search_call"}]}, "input[0].type"),
        ({"input": [{"role": "robot", "content": ""}]}, "input[0].role"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "input[0].content[0].type"),
        ({"input": [{"type": "function_call_output", "output": ""}]}, "input[0].call_id"),
        ({"tools": [{"type": "web_search"}]}, "tools[0].type"),
        ({"tools": CHAT_TOOLS}, "tools[0].name"),
        ({"tool_choice": {"type": "function", "name": "f"}}, "tool_choice"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema"),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": "colour"}}}}, "text.format"),
        ({"max_output_tokens": 0}, "max_output_tokens"),
        ({"background": True}, "background"),
        ({"include": ["message.output_text.logprobs"]}, "include[0]"),
    ],
)
def test_a_400_names_the_field_of_this_api(thinker, fields, param):
    answer = thinker.ask(RESPONSES, {"input": "Hello", **fields})
    assert (answer.status, answer.error["param"]) == (400, param)


def test_a_schema_that_is_not_strict_is_enforced_as_far_as_it_can_be(thinker):
    email = {"type": "string", "pattern": r"^(?!\.)[a-z.]+@[a-z]+$", "maxLength": 3}
    schema = {"type": "array", "items": email, "uniqueItems": True, "minItems": 1, "maxItems": 1}
    text_format = {"type": "json_schema", "name": "emails", "schema": schema}
    (address,) = json.loads(create(thinker, input="Hi", text={"format": text_format}, max_output_tokens=99).output_text)
    assert len(address) <= 3
    with pytest.raises(openai.BadRequestError, match="uniqueItems"):
        create(thinker, input="Hi", text={"format": text_format | {"strict": True}})


def test_a_router_sends_a_follow_up_to_the_replica_that_has_the_response(thinker, tiny_model):
    with serve(tiny_model, key="secret") as other, route([thinker, other], key="secret") as router:
        eventually(lambda: router.ask("/health").json["healthy"] == 2)
        firsts = [create(router, input="Hello") for _ in range(2)]
        assert sorted(thinker.ask(f"{RESPONSES}/{first.id}").status for first in firsts) == [200, 404]
        for first in [*firsts, *reversed(firsts)]:
            assert create(router, input="Again", previous_response_id=first.id).previous_response_id == first.id
            assert create(router, input=[{"id": first.output[-1].id}, *HELLO]).usage.input_tokens > 20
            assert router.client.responses.retrieve(first.id).output_text == first.output_text
        assert router.metric("router_retries_total") == 0
        router.client.responses.delete(firsts[0].id)
        assert router.ask(f"{RESPONSES}/{firsts[0].id}").status == router.ask(f"{RESPONSES}/%2E%2E").status == 404

        # Anthropic's API has the key in another header.
        body = {"messages": HELLO, "max_tokens": 2, "stream": True}
        events = router.ask(MESSAGES, body, authorization="", x_api_key="secret").named_events
        assert events[-1] == {"type": "message_stop"}
        assert router.ask(f"{MESSAGES}/count_tokens", {"messages": HELLO}).json["input_tokens"] > 0

        # The stream of a replica that dies ends with an error event.
        (owned_by_other,) = (r for r in (create(router, input="Hi") for _ in range(2)) if len(r.output) == 1)
        endless = {"input": "x", "previous_response_id": owned_by_other.id, "stream": True, "text": {"format": ENDLESS}}
        with closing(router.send(RESPONSES, endless)) as connection:
            response = connection.getresponse()
            other.kill()
            *events, error = answer_of(response).named_events
        assert (error["type"], error["code"], error["sequence_number"]) == ("error", "replica_lost", len(events))

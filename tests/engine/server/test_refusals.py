"""Bad requests get OpenAI's error, with the field that is at fault, and harm nothing."""

import json
from contextlib import closing

import pytest
from prometheus_client import CollectorRegistry

from engine import CompletionOutput, SamplingParams
from engine.frontend.output_processor import EngineRequest
from engine.server.core import output_collector
from engine.server.core.messages import OutputDelta
from engine.server.core.metrics import Metrics
from tests.engine.frontend.test_structured_outputs import WIDE
from tests.engine.server.running import CHAT, COMPLETIONS, HELLO, answer_of


def tool(name="f", **more):
    return {"type": "function", "function": {"name": name, **more}}


def saying(content, **more):
    return {"messages": [{"role": "user", "content": content, **more}]}


UNENFORCEABLE = {"type": "object", "properties": {"a": {"type": "array", "uniqueItems": True}}}
EITHER = [
    ({"temperature": -1}, "temperature"),
    ({"temperature": "nan"}, "temperature"),
    ({"top_p": 1.5}, "top_p"),
    ({"n": 0}, "n"),
    ({"n": 129}, "n"),
    ({"seed": 2**70}, "seed"),
    ({"max_tokens": -1}, "max_tokens"),
    ({"max_tokens": 1, "min_tokens": 2}, "min_tokens"),
    ({"stop": ["x"] * 33}, "stop"),
    ({"stop": ["x", "x" * 257]}, "stop[1]"),
    ({"stop_token_ids": [263]}, "stop_token_ids"),
    ({"logit_bias": {"263": 1}}, "logit_bias"),
    ({"logit_bias": {"x": 1}}, "logit_bias"),
    ({"logit_bias": {"5": 101}}, "logit_bias"),
    ({"prompt_logprobs": 21}, "prompt_logprobs"),
    ({"prompt_logprobs": 1, "stream": True}, "prompt_logprobs"),
    ({"stream_options": {"include_usage": True, "other": 1}}, "stream_options.other"),
    ({"best_of": 3}, "best_of"),
    ({"use_beam_search": True}, "use_beam_search"),
    ({"suffix": "end"}, "suffix"),
    ({"cache_salt": ""}, "cache_salt"),
    ({"priority": 1}, "priority"),
    ({"bad_words": [""]}, "bad_words"),
    ({"truncate_prompt_tokens": 0}, "truncate_prompt_tokens"),
    ({"thinking_token_budget": -2}, "thinking_token_budget"),
    ({"temprature": 0}, "temprature"),
    ({"response_format": {"type": "xml"}}, "response_format.type"),
    ({"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
    (
        {"response_format": {"type": "json_schema", "json_schema": {"schema": UNENFORCEABLE, "strict": True}}},
        "response_format",
    ),
    ({"response_format": {"type": "json_object"}, "guided_regex": "a"}, "response_format"),
    ({"guided_regex": "(", "stream": True}, "guided_regex"),
    ({"guided_json": {"description": "x" * 2**17}}, "guided_json"),
    ({"guided_json": WIDE}, "guided_json"),
    ({"structured_outputs": {"regex": "a", "choice": ["b"]}}, "structured_outputs"),
]
CHAT_ONLY = [
    ({"messages": None}, "messages"),
    ({"messages": []}, "messages"),
    ({"messages": [{"role": "robot", "content": "x"}]}, "messages[0].role"),
    (saying(None), "messages[0].content"),
    (saying([{"type": "image_url", "image_url": {"url": "x"}}]), "messages"),
    (saying([{"type": "input_audio", "input_audio": {}}]), "messages[0].content[0].type"),
    (saying([{"type": "text"}]), "messages[0].content[0].text"),
    (saying("x", audio={"id": "a"}), "messages[0].audio"),
    (saying("x" * 40000), "messages"),
    ({"max_completion_tokens": 0}, "max_completion_tokens"),
    ({"top_logprobs": 2}, "top_logprobs"),
    ({"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
    ({"modalities": ["audio"]}, "modalities"),
    ({"functions": [{"name": "f"}]}, "functions"),
    ({"reasoning_effort": "high"}, "reasoning_effort"),
    ({"continue_final_message": True, "add_generation_prompt": True}, "continue_final_message"),
    ({"tool_choice": "required"}, "tool_choice"),
    ({"tools": [tool()], "tool_choice": tool("g")}, "tool_choice"),
    ({"tools": [tool(), tool()]}, "tools"),
    ({"tools": [{"type": "custom", "custom": {"name": "f"}}]}, "tools[0].type"),
    ({"tools": [tool(parameters={"type": "string"})], "tool_choice": "required"}, "tools"),
    ({"tools": [tool(parameters=UNENFORCEABLE, strict=True)]}, "tools"),
]
COMPLETIONS_ONLY = [
    ({"prompt": None}, "prompt"),
    ({"prompt": []}, "prompt"),
    ({"prompt": [263]}, "prompt"),
    ({"prompt": [1, "x"]}, "prompt"),
    ({"prompt": [[1], []]}, "prompt"),
    ({"prompt": [[1.5]]}, "prompt[0][0]"),
    ({"prompt": ["x"] * 9, "n": 128}, "prompt"),
    ({"logprobs": -1}, "logprobs"),
    ({"prompt": [5] * 800, "echo": True, "logprobs": 20, "n": 128}, "logprobs"),
]
BAD = [
    *((CHAT, {"messages": HELLO} | change, param) for change, param in EITHER + CHAT_ONLY),
    *((COMPLETIONS, {"prompt": "x"} | change, param) for change, param in EITHER + COMPLETIONS_ONLY),
    ("/tokenize", {}, "prompt"),
    ("/tokenize", {"prompt": "x", "messages": HELLO}, "prompt"),
    ("/detokenize", {"tokens": [263]}, "tokens"),
]


@pytest.mark.parametrize(("path", "body", "param"), BAD, ids=[f"{path}-{param}" for path, _, param in BAD])
def test_a_400_names_the_field(tiny, path, body, param):
    answer = tiny.ask(path, body)
    assert (answer.status, answer.error["param"], answer.error["type"]) == (400, param, "invalid_request_error")


@pytest.mark.parametrize(
    "body",
    [b"", b"{", b"[]", b'{"prompt": "\xff"}', b'{"prompt": "\\ud800"}', b'{"n": NaN}', b"[" * 100_000],
    ids=lambda body: body[:20],
)
def test_a_body_that_is_not_a_json_object_is_refused(tiny, body):
    answer = tiny.ask(COMPLETIONS, body)
    assert (answer.status, answer.error["code"]) == (400, "invalid_json")


@pytest.mark.parametrize("depth", [130, 400, 900, 980, 5000])
def test_a_schema_that_is_nested_too_deeply_is_refused(tiny, depth):
    schema = '{"items":' * depth + "{}" + "}" * depth
    forced = {"messages": HELLO, "tools": [tool(parameters="SCHEMA")], "tool_choice": "required"}
    for body in {"messages": HELLO, "guided_json": "SCHEMA"}, forced:
        assert tiny.ask(CHAT, json.dumps(body).replace('"SCHEMA"', schema)).status == 400


def test_a_long_chain_of_rules_does_not_overflow_the_engine_cores_stack(tiny):
    grammar = "start: r0\n" + "".join(f"r{i}:r{i + 1}\n" for i in range(9000)) + 'r9000:"a"'
    assert tiny.ask(COMPLETIONS, {"prompt": "x", "guided_grammar": grammar}).json["choices"][0]["text"] == "a"


def test_a_response_over_the_buffer_limit_fails_unless_it_is_streamed(monkeypatch):
    monkeypatch.setattr(output_collector, "MAX_BUFFERED_ENTRIES", 10)
    request = EngineRequest(
        prompt=[1], prompt_text=None, params=SamplingParams(), seed=0, max_tokens=16, end_tokens=frozenset()
    )
    collector = output_collector.RequestOutputCollector(0, [request], Metrics(CollectorRegistry()), arrival_time=0)
    delta = OutputDelta(0, 0, [CompletionOutput(0, "", [5] * 6, None, None, None)], None)
    for _ in range(3):
        collector.take_deltas()
        collector.add_delta(delta)
    assert collector.error is None
    collector.add_delta(delta)
    assert collector.error.code == "response_too_large" and [taken.delta for taken in collector.take_deltas()] == [
        delta
    ]


def test_a_body_over_the_limit_is_refused_with_or_without_content_length(tiny):
    padded = json.dumps({"prompt": "x", "max_tokens": 1}).ljust(1_000_000).encode()
    assert tiny.ask(COMPLETIONS, padded).status == 200
    assert tiny.ask(COMPLETIONS, iter([padded, b" "])).status == 413
    with closing(tiny.send(COMPLETIONS, b"", content_length=str(10**12))) as connection:  # and none of it is sent
        assert answer_of(connection.getresponse()).error["code"] == "request_too_large"


@pytest.mark.parametrize(
    ("path", "body", "status", "help"),
    [
        (
            "/chat/completions",
            {},
            404,
            "/v1/messages/count_tokens, /v1/models, /v1/rerank, /v1/responses, /v1/score, /v2/rerank, /version",
        ),
        ("/v1/models/a/b", None, 404, "this server has model"),
        (COMPLETIONS, {"prompt": "x", "model": "a"}, 404, "this server has model"),
        (CHAT, None, 405, "takes POST, not GET"),
    ],
)
def test_an_unknown_route_model_or_method_is_refused(tiny, path, body, status, help):
    answer = tiny.ask(path, body)
    assert answer.status == status and answer.error["message"].endswith(help) and answer.headers["x-request-id"]


def test_the_openapi_document_describes_the_bodies(tiny):
    document = tiny.ask("/openapi.json").json
    reference = document["paths"][CHAT]["post"]["requestBody"]["content"]["application/json"]["schema"]["$ref"]
    schema = document["components"]["schemas"][reference.rpartition("/")[2]]
    assert schema["required"] == ["messages"] and schema["properties"]["n"]["maximum"] == 128

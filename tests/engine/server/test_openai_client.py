"""OpenAI's own client, against a real server with a real model. It checks each response against its types."""

import json
import re
from typing import Literal

import openai
import pydantic
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

from tests.engine.api_helpers import oracle
from tests.engine.checkpoints import REAL_MODEL
from tests.engine.server.running import serve

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's word for /v1/completions

EXPECTED = oracle("smollm2")
CHAT, PLAIN = EXPECTED["chat"], EXPECTED["prompt-0"]
GREEDY = {"model": "model", "temperature": 0}
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"type": "function", "function": {"name": "get_weather", "parameters": CITY}}
CLOCK = {"type": "function", "function": {"name": "get_time", "parameters": CITY}}


def user(content):
    return {"role": "user", "content": content}


def start(*flags):
    return serve(REAL_MODEL, *flags, key="secret")


def strict_client(server):
    return server.client.with_options(_extra_kwargs={"_strict_response_validation": True})


@pytest.fixture(scope="module")
def server():
    with start("--dtype=float32") as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    return strict_client(server)


def stable_fields(choice):
    message = choice.message
    calls = [(call.function.name, call.function.arguments) for call in message.tool_calls or ()]
    return message.content or None, message.model_extra.get("reasoning_content"), calls, choice.finish_reason


def whole_and_streamed(client, **request):
    """Returns a chat's only choice, after checking that the client assembles the same choice from a stream."""
    request, state = GREEDY | {"max_completion_tokens": 80} | request, ChatCompletionStreamState()
    stream = client.chat.completions.create(**request, stream=True)
    (whole,) = client.chat.completions.create(**request).choices
    for chunk in stream:
        state.handle_chunk(chunk)
    assert stable_fields(state.current_completion_snapshot.choices[0]) == stable_fields(whole)
    return stable_fields(whole)


def test_models_lists_the_served_model(client):
    (model,) = client.models.list()
    assert (model.id, model.max_model_len) == ("model", 8192) and client.models.retrieve("model") == model


def test_chat_matches_transformers_and_counts_cached_tokens(client):
    assert whole_and_streamed(client, messages=CHAT["messages"]) == (CHAT["text"], None, [], "stop")
    parts = [message | {"content": [{"type": "text", "text": message["content"]}]} for message in CHAT["messages"]]
    reply = client.chat.completions.create(**GREEDY, messages=parts, logprobs=True, top_logprobs=3, user="ada")
    prompt, made, scores = len(CHAT["prompt_token_ids"]), len(CHAT["token_ids"]), reply.choices[0].logprobs.content
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens) == (
        prompt,
        made,
        prompt + made,
    )
    assert reply.usage.prompt_tokens_details.cached_tokens == (prompt - 1) // 16 * 16 > 0
    assert reply.id == f"chatcmpl-{reply._request_id}"
    assert [score.logprob for score in scores] == pytest.approx(CHAT["logprobs"], abs=1e-3)
    assert b"".join(bytes(score.bytes) for score in scores).decode() == CHAT["text"] + "<|im_end|>"
    for score in scores:
        first, second, third = score.top_logprobs
        assert (first.token, first.logprob) == (
            score.token,
            score.logprob,
        ) and third.logprob < second.logprob < first.logprob


def test_a_stream_ends_with_its_usage(client):
    *chunks, last = client.chat.completions.create(
        **GREEDY,
        messages=CHAT["messages"],
        n=2,
        max_completion_tokens=3,
        stream=True,
        stream_options={"include_usage": True},
    )
    assert (last.choices, last.usage.completion_tokens) == ([], 6) and not any(chunk.usage for chunk in chunks)
    for index in range(2):
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == index]
        assert own[0].delta.role == "assistant" and [choice.finish_reason for choice in own] == [None] * 4 + ["length"]


def test_completions_take_text_token_ids_and_lists(client):
    text, ids = PLAIN["prompt"], PLAIN["prompt_token_ids"]
    (choice,) = client.completions.create(**GREEDY, prompt=text, max_tokens=24, logprobs=0).choices
    assert choice.text == PLAIN["text"] and choice.logprobs.token_logprobs == pytest.approx(PLAIN["logprobs"], abs=1e-3)
    opening = "".join(choice.logprobs.tokens[:2])
    for prompt, count in (ids, 2), ([text, text], 4), ([ids, ids], 4):
        choices = client.completions.create(**GREEDY, prompt=prompt, max_tokens=2, n=2).choices
        assert [(choice.index, choice.text) for choice in choices] == [(index, opening) for index in range(count)]


def test_a_streamed_completion_stops_at_a_string(server):
    stop = PLAIN["text"].split()[3]
    chunks = list(server.client.completions.create(**GREEDY, prompt=PLAIN["prompt"], stop=stop, stream=True))
    assert "".join(chunk.choices[0].text for chunk in chunks) == PLAIN["text"].partition(stop)[0]
    assert (chunks[-1].choices[0].finish_reason, chunks[-1].choices[0].stop_reason) == ("stop", stop)


def test_echo_scores_a_prompt_as_transformers_does(server):
    ids = PLAIN["prompt_token_ids"] + PLAIN["token_ids"]
    reply = server.client.completions.create(**GREEDY, prompt=ids, echo=True, logprobs=1, max_tokens=0)
    text, scores = reply.choices[0].text, reply.choices[0].logprobs
    assert text == PLAIN["prompt"] + PLAIN["text"] == "".join(scores.tokens) and reply.usage.completion_tokens == 0
    assert scores.token_logprobs[0] is scores.top_logprobs[0] is None
    assert scores.token_logprobs[-24:] == pytest.approx(PLAIN["logprobs"], abs=1e-3)
    assert all(text.startswith(token, offset) for token, offset in zip(scores.tokens, scores.text_offset, strict=True))


def test_the_same_seed_gives_the_same_sample(client):
    def sample(seed):
        request = {"seed": seed, "n": 3, "max_tokens": 6, "top_p": 0.95, "presence_penalty": 0.5}
        return [choice.text for choice in client.completions.create(model="model", prompt="Once", **request).choices]

    assert sample(1) == sample(1) != sample(2) and len(set(sample(1))) == 3


def test_tokenize_and_detokenize_round_trip(client):
    def post(path, **body):
        return client.post(str(client.base_url.join(path)), body=body, cast_to=object)

    assert post("/tokenize", prompt=PLAIN["prompt"])["tokens"] == PLAIN["prompt_token_ids"]
    assert post("/tokenize", messages=CHAT["messages"])["tokens"] == CHAT["prompt_token_ids"]
    assert post("/detokenize", tokens=CHAT["prompt_token_ids"]) == {"prompt": CHAT["prompt"]}
    bare = post("/tokenize", messages=CHAT["messages"], chat_template_kwargs={"add_generation_prompt": False})
    assert post("/detokenize", tokens=bare["tokens"])["prompt"] + "<|im_start|>assistant\n" == CHAT["prompt"]


def test_parse_fills_a_pydantic_model(client):
    class Person(pydantic.BaseModel):
        name: str
        city: Literal["Rome", "Paris"]
        age: int

    question = [user("Ada is 31 and lives in Paris. Who is it?")]
    (choice,) = client.chat.completions.parse(**GREEDY, messages=question, response_format=Person).choices
    assert choice.message.parsed == Person(name="Ada", city="Paris", age=31) and " " not in choice.message.content


@pytest.mark.parametrize(
    ("extra", "pattern"),
    [
        ({"response_format": {"type": "json_object"}, "logit_bias": {"109": 20}}, r"\{.*\}"),
        ({"structured_outputs": {"choice": ["It is Kyoto", "It is Tokyo"]}}, "It is Tokyo"),
        ({"guided_regex": r"\d{3}-\d{2}"}, r"\d{3}-\d{2}"),
        ({"guided_grammar": 'root ::= "It is " ("Kyoto" | "Tokyo") "!"'}, "It is Tokyo!"),
    ],
)
def test_structured_output_follows_its_constraint(client, extra, pattern):
    content, _, _, reason = whole_and_streamed(client, messages=CHAT["messages"], extra_body=extra)
    assert re.fullmatch(pattern, content) and reason == "stop"


def weather_talk(reasoning_state="", answer=None):
    """A model this small writes tool calls or reasoning content only if the prompt has examples of them."""

    def turn(city):
        call = {
            "id": "1",
            "type": "function",
            "function": {"name": "get_weather", "arguments": json.dumps({"city": city})},
        }
        reply = {
            "content": reasoning_state.format(city) + (answer or "").format(city),
            "tool_calls": [] if answer else [call],
        }
        return [user(f"Weather in {city}?"), {"role": "assistant", **reply}]

    return [*turn("Oslo"), *turn("Rome"), user("Weather in Paris?")]


PARIS = [("get_weather", '{"city": "Paris"}')]
REASONING = "<think>\nThe city is {}.\n</think>"


def test_a_tool_is_called_and_its_result_is_used(client):
    (choice,) = client.chat.completions.create(**GREEDY, messages=weather_talk(), tools=[WEATHER]).choices
    called = choice.message
    assert stable_fields(choice) == (None, None, PARIS, "tool_calls")
    result = {"role": "tool", "tool_call_id": called.tool_calls[0].id, "content": "It is 23 degrees."}
    talk = [user("Weather in Paris?"), called, result, {"role": "assistant", "content": "In Paris it is"}]
    request = {"tools": [WEATHER], "tool_choice": "none", "extra_body": {"continue_final_message": True}}
    assert whole_and_streamed(client, messages=talk, max_completion_tokens=4, **request)[0] == " 23 degrees"


@pytest.mark.parametrize(
    ("choice", "names"),
    [
        ("required", {"get_weather", "get_time"}),
        ({"type": "function", "function": {"name": "get_time"}}, {"get_time"}),
        ({"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [CLOCK]}}, {"get_time"}),
    ],
)
@pytest.mark.full
def test_a_call_can_be_forced_on_a_model_that_would_not_make_it(client, choice, names):
    request = {"tools": [WEATHER, CLOCK], "tool_choice": choice, "parallel_tool_calls": False}
    content, _, ((name, arguments),), reason = whole_and_streamed(client, messages=[user("I love Paris.")], **request)
    assert (content, json.loads(arguments), reason) == (None, {"city": "Paris"}, "tool_calls") and name in names


def test_the_client_raises_its_usual_exceptions(server, client):
    with pytest.raises(openai.BadRequestError) as refused:
        client.chat.completions.create(model="model", messages=[user("word " * 9000)])
    assert (refused.value.param, refused.value.code) == ("messages", "context_length_exceeded")
    with pytest.raises(openai.NotFoundError, match="this server has model"):
        client.completions.create(model="gpt-4", prompt="x")
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="secreT").models.list()
    assert "word" not in server.log and "secret" not in server.log


def test_llama_tool_calls_and_reasoning_content_are_parsed():
    with start("--tool-call-parser=llama3_json", "--reasoning-parser=qwen3") as server:
        found = whole_and_streamed(strict_client(server), messages=weather_talk(REASONING), tools=[WEATHER])
    assert found == (None, "The city is Paris.", PARIS, "tool_calls")


@pytest.mark.full
def test_ernie_reasoning_content_responses_and_tool_calls_are_parsed(tmp_path):
    template = tmp_path / "template.jinja"
    template.write_text(
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
        "<|im_start|>assistant\n<think>\n\n"
    )
    with start("--tool-call-parser=ernie", f"--chat-template={template}") as server:
        client, answered = strict_client(server), weather_talk(REASONING, "\n<response>\n{} is fine.\n</response>")
        assert whole_and_streamed(client, messages=answered) == ("Paris is fine.", "The city is Paris.", [], "stop")
        found = whole_and_streamed(client, messages=weather_talk(REASONING), tools=[WEATHER], tool_choice="required")
        assert found == (None, "The city is Paris.", PARIS, "tool_calls")

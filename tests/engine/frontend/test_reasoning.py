"""What holds within reasoning content: no stop string ends it, a budget does, and no grammar constrains it."""

import json

import pytest

from engine import LLM, EngineError, SamplingParams, StructuredOutputsParams
from engine.frontend.chat_processor import Conversation
from engine.frontend.grammar import Grammar
from engine.frontend.markers import THINK
from engine.frontend.output_processor import CompletionState
from engine.frontend.tool_parsers.tool_choice import ToolChoice
from tests.engine.frontend.test_tool_formats import CLOCK, chat_processor
from tests.engine.frontend.test_tool_parsers import TOKENIZER
from tests.engine.runtime.test_async_scheduling import FakeAsyncBackend
from tests.engine.vocabularies import TEMPLATE, byte_tokens

HELLO = [{"role": "user", "content": "Hello"}]
OPENS_THINKING = TEMPLATE + "<think>"
MAY_THINK = TEMPLATE + "{% if enable_thinking is false %}<think></think>\n\n{% endif %}"
HARMONY_REASONING = "<|channel|>analysis<|message|>A plan.<|end|><|start|>assistant<|channel|>final<|message|>"
X, H, LESS_THAN, SEVEN = byte_tokens(b"xH<7")
NGRAM = {"method": "ngram", "prompt_lookup_min": 1, "adaptive": False}


def create_request(template, params, choice=None, grammar=None, **conversation):
    choice = choice or ToolChoice()
    conversation = Conversation(**{"messages": HELLO, "tools": choice.functions} | conversation)
    return chat_processor(template).create_request(conversation, params, choice, grammar, add_special_tokens=False)[0]


@pytest.mark.parametrize(
    ("template", "stop", "reply", "expected"),
    [
        (MAY_THINK, "END", "<think>The END.</think>\n\nOne END two", "<think>The END.</think>\n\nOne "),
        (MAY_THINK, "\n", "\n<think>a\nb</think>\n\nOne\ntwo", "\n<think>a\nb</think>\n\nOne"),
        (MAY_THINK, "\n", "\nOne", ""),
        (MAY_THINK, "<th", "<thin air", ""),
        (MAY_THINK, "END", "One <think>END", "One <think>"),
        (OPENS_THINKING, ">x", "END</think>x>x", "END</think>x"),
        (TEMPLATE + "<|channel|><|call|>", "an", f"{HARMONY_REASONING}Japan", f"{HARMONY_REASONING}Jap"),
    ],
)
def test_a_stop_string_counts_only_in_the_answer(template, stop, reply, expected):
    request = create_request(template, SamplingParams(stop=stop, max_tokens=99))
    completion = CompletionState(request, 0, TOKENIZER, None, b"")
    for token in byte_tokens(reply.encode()):
        if not completion.finish_reason:
            completion.append(token, None)
    output = completion.take_output()
    assert (output.text, output.stop_reason) == (expected, stop)


@pytest.fixture(params=["plain", "drafts", "async", "async drafts"])
def any_llm(request, checkpoint, monkeypatch):
    """An engine with each kind of step loop."""
    if "async" in request.param:
        monkeypatch.setattr("engine.backends.cpu.backend.CpuBackend", FakeAsyncBackend)
        monkeypatch.delattr(FakeAsyncBackend, "sample")  # a second sample is taken while the logits are still there
    speculative_config = NGRAM if "drafts" in request.param else None
    with LLM(checkpoint(), backend="cpu", threads=1, max_model_len=512, speculative_config=speculative_config) as llm:
        yield llm


@pytest.fixture
def checkpoint(folder):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 512}))
    return lambda: folder


@pytest.mark.parametrize("budget", [0, 7])
def test_reasoning_is_closed_when_its_budget_is_used_up(any_llm, budget):
    params = SamplingParams(temperature=0, logit_bias={X: 100}, max_tokens=budget + 11, thinking_token_budget=budget)
    (result,) = any_llm.chat(HELLO, params, chat_template=OPENS_THINKING)
    assert result.outputs[0].text == "x" * budget + "</think>xxx"

    params.structured_outputs = StructuredOutputsParams(choice=["xy"])
    (result,) = any_llm.chat(HELLO, params, chat_template=OPENS_THINKING)
    assert result.outputs[0].text == "x" * budget + "</think>xy"


def test_a_plain_prompt_cannot_have_a_thinking_budget(llm):
    with pytest.raises(EngineError, match="only to a chat's reply"):
        llm.generate("<think>", SamplingParams(thinking_token_budget=5))


@pytest.mark.parametrize(
    ("template", "effort", "prompt_end", "budget"),
    [
        (MAY_THINK, "none", "<think></think>\n\n", None),
        (MAY_THINK, "low", "[assistant]", 1024),
        (MAY_THINK, "high", "[assistant]", None),
        (OPENS_THINKING, "none", "<think>", 0),
        (TEMPLATE + "{{ reasoning_effort }}<think>", "low", "low<think>", None),
        (TEMPLATE + "<|channel|><|call|>{{ reasoning_effort }}", "none", "low", 0),
    ],
)
def test_reasoning_effort_becomes_the_templates_switch_or_a_budget(template, effort, prompt_end, budget):
    request = create_request(template, SamplingParams(), reasoning_effort=effort)
    assert request.prompt_text.endswith(prompt_end)
    assert (request.reasoning.token_budget if request.reasoning else None) == budget


def test_an_explicit_budget_outranks_the_effort_and_an_unknown_effort_is_refused():
    request = create_request(MAY_THINK, SamplingParams(thinking_token_budget=9), reasoning_effort="low")
    assert (request.reasoning.tags, request.reasoning.token_budget) == (THINK, 9)
    with pytest.raises(EngineError, match="expected one of none, minimal, low"):
        create_request(MAY_THINK, SamplingParams(), reasoning_effort="huge")


def run(llm, request):
    (completion,) = llm._engine.add(request)
    while not completion.finish_reason:
        llm._engine.step()
    return completion.take_output().text


@pytest.mark.parametrize(("template", "reasoning"), [(TEMPLATE, ""), (OPENS_THINKING, "HHH</think>")])
def test_a_model_that_would_answer_in_words_is_not_pushed_into_a_call(any_llm, template, reasoning):
    def reply(logit_bias):
        params = SamplingParams(temperature=0, logit_bias=logit_bias, max_tokens=25, thinking_token_budget=3)
        digits = Grammar("start: /[0-9]{3}/", "response_format")
        return run(any_llm, create_request(template, params, ToolChoice([CLOCK]), digits))

    # Of the tokens that the grammar allows, "<" is the likeliest in both cases. It begins a call.
    assert reply({H: 100, LESS_THAN: 70, SEVEN: 40}) == reasoning + "777"
    assert reply({LESS_THAN: 100, SEVEN: 40}).removeprefix("<<<</think>").startswith("<tool_call>\n")


PERSON = {
    "type": "object",
    "properties": {"name": {"enum": ["Ada Lovelace"]}, "born": {"const": 1815}},
    "required": ["name", "born"],
    "additionalProperties": False,
}


@pytest.mark.parametrize(
    ("written", "continuation"),
    [
        ('{"name":"Ada', ' Lovelace","born":1815}'),
        ('{\n  "name": "Ada ', 'Lovelace","born":1815}'),
        ("Here she is: ", '{"name":"Ada Lovelace","born":1815}'),
    ],
)
def test_a_message_that_has_begun_its_json_is_continued(llm, written, continuation):
    params = SamplingParams(max_tokens=50, structured_outputs=StructuredOutputsParams(json=PERSON))
    (result,) = llm.chat([*HELLO, {"role": "assistant", "content": written}], params, continue_final_message=True)
    assert result.outputs[0].text == continuation


@pytest.mark.parametrize(
    ("written", "message"),
    [('{"age": ', "not the start of JSON that fits"), ('{"name":"Ada Lovelace","born":1815}', "is already all")],
)
def test_json_that_cannot_be_continued_is_refused(llm, written, message):
    params = SamplingParams(structured_outputs=StructuredOutputsParams(json=PERSON))
    with pytest.raises(EngineError, match=message):
        llm.chat([*HELLO, {"role": "assistant", "content": written}], params, continue_final_message=True)

"""The round trip of tool calls through published chat templates, which are not part of this repository.

CHAT_TEMPLATES names folders of `.jinja` files, separated by colons. docs/tool-calling.md says where to find some.
"""

import json
import os
import re
from pathlib import Path

import pytest

from engine import EngineError, SamplingParams
from engine.frontend.chat_processor import Conversation
from engine.frontend.tool_parsers import detect_tool_format
from engine.frontend.tool_parsers.template_support import probe_template
from engine.frontend.tool_parsers.tool_choice import ToolChoice
from tests.engine.frontend.test_tool_formats import chat_processor, history, read_in_any_chunking
from tests.engine.frontend.test_tool_parsers import allows

pytestmark = pytest.mark.full

PROPERTIES = {
    "text": {"type": "string", "description": "Some text."},
    "count": {"type": "integer", "description": "A count."},
    "exact": {"type": "boolean", "description": "A flag."},
    "tags": {"type": "array", "items": {"type": "string"}, "description": "A list."},
}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": ["text"]}
FUNCTIONS = [{"name": name, "description": "A tool.", "parameters": PARAMETERS} for name in ("save", "look_up")]
VALUES = [{"text": 'Zoë said "<b>{1}</b>"\n  twice', "count": 3, "exact": True, "tags": ["a", "b"]}, {"text": "42"}]
CALLS = [(function["name"], json.dumps(values)) for function, values in zip(FUNCTIONS, VALUES, strict=True)]
IDS = ("abcdefgh1", "abcdefgh2")


def templates():
    for folder in filter(None, os.environ.get("CHAT_TEMPLATES", "").split(":")):
        for path in sorted(Path(folder).glob("*.jinja")):
            if detect_tool_format(path.read_text()):
                yield pytest.param(path.read_text(), id=path.stem)


def skip_unless_it_renders_calls(template):
    """Some collections have templates that were edited for llama.cpp's own Jinja, and fail in transformers' sandbox."""
    question, called, result = history(CALLS[:1], IDS)
    as_text = {**called["tool_calls"][0], "function": {"name": CALLS[0][0], "arguments": CALLS[0][1]}}
    tools = [{"type": "function", "function": function} for function in FUNCTIONS]
    errors = []
    for message in called, called | {"tool_calls": [as_text]}:
        try:
            template.render([question, message, result], {"tools": tools})
        except EngineError as error:
            errors.append(error)
    if len(errors) == 2:
        pytest.skip(str(errors[0]))


@pytest.mark.parametrize("num_calls", [1, 2])
@pytest.mark.parametrize("source", list(templates()))
def test_calls_that_a_template_has_written_are_parsed_and_give_the_same_prompt_again(source, num_calls):
    processor = chat_processor(source)
    skip_unless_it_renders_calls(processor.input_processor.chat_template)

    def render(messages, **settings):
        return processor.render(Conversation(messages=messages, tools=FUNCTIONS, **settings)).text

    conversation = history(CALLS[:num_calls], IDS)
    prompt_with_results = render(conversation)
    assert all(f"R{index}" in prompt_with_results for index in range(num_calls))
    if num_calls == 2 and not probe_template(processor.input_processor.chat_template).takes_parallel_calls:
        assert prompt_with_results.count("42") == 1  # the calls went in one at a time, so no one reply holds both
        return

    # The reply is what the turn with the calls adds to the prompt, less the template's end of a turn.
    question = conversation[:1]
    whole_turn = render(conversation[:2], add_generation_prompt=False)
    shared = os.path.commonprefix([render(question), whole_turn])  # noqa: RUF071 - these are not paths
    shared = re.sub("<[^<>]*$", "", shared)  # two different tags may begin alike
    text_turn = render([*question, {"role": "assistant", "content": "ANSWER"}], add_generation_prompt=False)
    end_of_turn = text_turn.rpartition("ANSWER")[2].strip()
    reply = whole_turn[len(shared) :].rstrip().removesuffix(end_of_turn).removesuffix("<|call|>")
    if render(question).rstrip().endswith("<think>") and "</think>" not in reply:
        reply = f"</think>{reply}"  # the template has left the reasoning content out of the finished turn

    choice = ToolChoice(FUNCTIONS, required=True)
    request, reply_format = processor.create_request(
        Conversation(messages=question, tools=FUNCTIONS), SamplingParams(), choice, None, add_special_tokens=False
    )
    assert allows(request.grammar.lark, reply), reply

    _, auto_format = processor.create_request(
        Conversation(messages=question, tools=FUNCTIONS),
        SamplingParams(),
        ToolChoice(FUNCTIONS),
        None,
        add_special_tokens=False,
    )
    _, content, calls = read_in_any_chunking(auto_format, reply)
    assert read_in_any_chunking(reply_format, reply)[2] == calls
    assert [json.loads(arguments) for _, arguments in calls] == VALUES[:num_calls] and content == ""
    assert render(history(calls, IDS)) == prompt_with_results

"""Each family's way of writing tool calls: its parser, its grammar, and how earlier calls go back into a prompt."""

import json
import random
from contextlib import suppress
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine import EngineError, SamplingParams
from engine.config import JsonConfig
from engine.frontend.chat_processor import ChatProcessor, Conversation
from engine.frontend.chat_template import ChatTemplate
from engine.frontend.input_processor import InputProcessor
from engine.frontend.markers import MARKERS
from engine.frontend.messages import tool_call
from engine.frontend.tool_parsers import TOOL_FORMATS, choose_tool_format
from engine.frontend.tool_parsers.reply_parser import ReplyFormat, ReplyParser
from engine.frontend.tool_parsers.tool_choice import ToolChoice, reply_grammar
from tests.engine.checkpoints import VOCAB
from tests.engine.frontend.test_tool_parsers import GRAMMAR_COMPILER, TOKENIZER, allows, read
from tests.regression.specs import seeded

PROPERTIES = {"city": {"type": "string"}, "days": {"type": "integer"}}
WEATHER = {"name": "weather", "parameters": {"type": "object", "properties": PROPERTIES, "required": ["city"]}}
CLOCK = {"name": "clock"}
CALLS = [("weather", '{"city": "12", "days": 3}'), ("clock", "{}")]
ARGUMENTS = CALLS[0][1]

# What each family's model writes for CALLS.
REPLIES = {
    "granite": f'<|tool_call|>[{{"name": "weather", "arguments": {ARGUMENTS}}}, '
    '{"name": "clock", "arguments": {}}]',
    "mistral": f'[TOOL_CALLS][{{"name": "weather", "arguments": {ARGUMENTS}, "id": "a1B2c3D4e"}}, '
    '{"name": "clock", "arguments": {}}]',
    "mistral_v11": f"[TOOL_CALLS]weather[CALL_ID]a1B2c3D4e[ARGS]{ARGUMENTS}[TOOL_CALLS]clock[ARGS]{{}}",
    "deepseek_v3": "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>weather\n"
    f"```json\n{ARGUMENTS}\n```<｜tool▁call▁end｜>\n"
    "<｜tool▁call▁begin｜>function<｜tool▁sep｜>clock\n```json\n{}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    "deepseek_v31": f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>weather<｜tool▁sep｜>{ARGUMENTS}<｜tool▁call▁end｜>"
    "<｜tool▁call▁begin｜>clock<｜tool▁sep｜>{}<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    "kimi_k2": "<|tool_calls_section_begin|>"
    f"<|tool_call_begin|>functions.weather:7<|tool_call_argument_begin|>{ARGUMENTS}<|tool_call_end|>"
    "<|tool_call_begin|>functions.clock:8<|tool_call_argument_begin|>{}<|tool_call_end|><|tool_calls_section_end|>",
    "glm45": "<tool_call>weather\n<arg_key>city</arg_key>\n<arg_value>12</arg_value>\n"
    "<arg_key>days</arg_key>\n<arg_value>3</arg_value>\n</tool_call>\n<tool_call>clock\n</tool_call>",
    "glm47": "<tool_call>weather<arg_key>city</arg_key><arg_value>12</arg_value>"
    "<arg_key>days</arg_key><arg_value>3</arg_value></tool_call><tool_call>clock</tool_call>",
    "qwen3_coder": "<tool_call>\n<function=weather>\n<parameter=city>\n12\n</parameter>\n"
    "<parameter=days>\n3\n</parameter>\n</function>\n</tool_call>\n<tool_call>\n<function=clock>\n</function>\n</tool_call>",
}


def reply_format(name, functions=(WEATHER, CLOCK), reasoning_state="none"):
    parameters = {function["name"]: function.get("parameters", {}) for function in functions}
    return ReplyFormat(TOOL_FORMATS[name], reasoning_state, tuple(parameters), parameters=parameters)


def read_in_any_chunking(form, text):
    whole = read(form, [text])
    assert read(form, text) == whole
    for cut in range(0, len(text), 7):
        assert read(form, [text[:cut], text[cut:]]) == whole
    return whole


@pytest.mark.parametrize("name", REPLIES)
def test_a_familys_calls_are_parsed_and_are_allowed_by_its_grammar(name):
    form, reply = reply_format(name, reasoning_state="possible"), REPLIES[name]
    assert read_in_any_chunking(form, reply) == ("", "", CALLS)
    after_text = f"<think>Hm.</think>\nLet me see.\n{reply}"
    assert read_in_any_chunking(form, after_text) == ("Hm.", "Let me see.", CALLS)
    assert allows(reply_grammar(form, ToolChoice([WEATHER, CLOCK], required=True), None), reply)
    assert allows(reply_grammar(form, ToolChoice([WEATHER, CLOCK]), None), after_text)


@pytest.mark.parametrize("name", REPLIES)
def test_a_call_of_a_tool_that_was_not_offered_stays_in_the_answer(name):
    assert read_in_any_chunking(reply_format(name, [{"name": "other"}]), REPLIES[name]) == ("", REPLIES[name], [])


@pytest.mark.parametrize("name", REPLIES)
def test_a_string_argument_is_streamed_and_a_reply_that_is_cut_short_keeps_its_call(name):
    cut = REPLIES[name][: REPLIES[name].index("12") + 1]
    (event,) = ReplyParser(reply_format(name)).push(cut)
    assert (event.name, event.arguments) == ("weather", '{"city": "1')
    assert read(reply_format(name), [cut]) == ("", "", [("weather", '{"city": "1')])


FRAGMENTS = [*sorted(MARKERS), *'{}[]",\\<> \n', "weather", "<function=", "<parameter=", "</parameter>", "city", " to="]


@seeded
@given(
    name=st.sampled_from(list(TOOL_FORMATS)),
    cut=st.integers(0, 150),
    noise=st.lists(st.sampled_from(FRAGMENTS), max_size=12).map("".join),
    size=st.integers(1, 9),
)
def test_a_reply_that_goes_astray_parses_the_same_however_it_is_split(name, cut, noise, size):
    form, text = reply_format(name), TOOL_FORMATS[name].format_calls(CALLS)[:cut] + noise
    assert read(form, [text[start : start + size] for start in range(0, len(text), size)]) == read(form, [text])


ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (f"{ANALYSIS}<|channel|>final<|message|>Sunny.", ("Hm.", "Sunny.", [])),
        ("<|channel|>final<|message|>Sunny.", ("", "Sunny.", [])),
        (
            f"{ANALYSIS}<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{ARGUMENTS}",
            ("Hm.", "", CALLS[:1]),
        ),
        (f" to=functions.weather<|channel|>commentary json<|message|>{ARGUMENTS}", ("", "", CALLS[:1])),
        (
            "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant"
            " to=functions.clock<|channel|>commentary json<|message|>{}",
            ("", "Wait.", CALLS[1:]),
        ),
    ],
)
def test_harmonys_channels_become_reasoning_content_and_calls(reply, expected):
    assert read_in_any_chunking(reply_format("harmony"), reply) == expected
    assert allows(reply_grammar(reply_format("harmony"), ToolChoice([WEATHER, CLOCK]), None), reply)


def test_harmony_drops_a_header_that_is_cut_short_and_keeps_text_that_has_none():
    assert read(reply_format("harmony"), [f"{ANALYSIS}<|channel|>fin"]) == ("Hm.", "", [])
    assert read(reply_format("harmony"), ["Sunny."]) == ("", "Sunny.", [])


POINT = {"type": "object", "properties": {"x": {"type": "number"}}, "required": ["x"], "additionalProperties": False}


def function_of(schema, strict=False):
    parameters = {"type": "object", "properties": {"a": schema}, "required": ["a"], "$defs": {"Point": POINT}}
    return {"name": "f", "parameters": parameters, "strict": strict}


def qwen_call(text):
    return f"<tool_call>\n<function=f>\n<parameter=a>\n{text}\n</parameter>\n</function>\n</tool_call>"


@pytest.mark.parametrize(
    ("schema", "text", "value", "forbidden"),
    [
        ({"type": "string"}, '  if a < b:\n\t"é"\\n\n', '  if a < b:\n\t"é"\\n\n', None),
        ({"type": "string"}, "", "", None),
        ({"type": "string"}, "true", "true", None),
        ({"type": "boolean"}, "True", True, "1"),
        ({"type": "boolean"}, "false", False, "no"),
        ({"type": "integer", "maximum": 5}, "5", 5, "6"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "None", None, None),
        ({"type": ["string", "null"]}, "12", "12", None),
        ({"enum": ["1", 2]}, "2", 2, "3"),
        ({"type": "string", "enum": ["1", "two"]}, "1", "1", "three"),
        ({"$ref": "#/$defs/Point"}, '{"x": 1.5}', {"x": 1.5}, '{"y": 1.5}'),
        ({"type": "array", "items": {"$ref": "#/$defs/Point"}}, '[{"x": 1}]', [{"x": 1}], "[1]"),
        ({"type": "string", "pattern": "^[a-z]+$"}, '"abc"', "abc", '"ABC"'),
        ({}, "[1, NaN]", "[1, NaN]", None),
    ],
)
def test_an_argument_between_tags_gets_the_type_that_its_schema_has(schema, text, value, forbidden):
    function = function_of(schema, strict=True)
    form = reply_format("qwen3_coder", [function])
    ((_, arguments),) = read_in_any_chunking(form, qwen_call(text))[2]
    assert json.loads(arguments) == {"a": value}
    grammar = reply_grammar(form, ToolChoice([function], required=True), None)
    assert allows(grammar, qwen_call(text))
    assert forbidden is None or not allows(grammar, qwen_call(forbidden))


def test_a_schema_that_refers_to_itself_without_end_is_no_hazard_to_the_parser():
    function = {"name": "f", "parameters": {"properties": {"a": {"anyOf": [{"$ref": "#/properties/a"}] * 9}}}}
    assert read(reply_format("qwen3_coder", [function]), [qwen_call("1")])[2] == [("f", '{"a": 1}')]


def test_a_union_of_argument_lists_is_refused_only_if_it_is_strict():
    function = {"name": "f", "parameters": {"anyOf": [{"required": ["a"]}, {"required": ["b"]}]}}
    form = reply_format("qwen3_coder", [function])
    assert allows(reply_grammar(form, ToolChoice([function], required=True), None), qwen_call("1"))
    with pytest.raises(EngineError, match="one by one"):
        reply_grammar(form, ToolChoice([function | {"strict": True}], required=True), None)


LOOK_AHEAD = {"type": "string", "pattern": r"^(?!\.)[a-z.]+@[a-z]+$", "format": "unheard-of"}


def test_a_function_that_is_not_strict_loses_only_the_patterns_that_cannot_be_enforced():
    properties = {"pattern": LOOK_AHEAD, "code": {"type": "string", "pattern": "^[0-9]+$"}}
    function = {"name": "f", "parameters": {"properties": properties}}
    form = reply_format("hermes", [function])
    grammar = reply_grammar(form, ToolChoice([function], required=True), None)
    assert allows(grammar, form.tool_format.format_calls([("f", '{"pattern": "anything", "code": "1"}')]))
    assert not allows(grammar, form.tool_format.format_calls([("f", '{"pattern": 1}')]))
    assert not allows(grammar, form.tool_format.format_calls([("f", '{"code": "x"}')]))
    with pytest.raises(EngineError, match="cannot be used"):
        GRAMMAR_COMPILER.start(reply_grammar(form, ToolChoice([function | {"strict": True}], required=True), None))


def test_a_line_break_after_ernies_call_does_not_force_another_call():
    form = reply_format("ernie", reasoning_state="open")
    grammar = reply_grammar(form, ToolChoice([CLOCK], required=True), None)
    call = '<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>\n'
    assert allows(grammar, f"Hm.\n</think>\n\n\n{call}") and allows(grammar, f"Hm.\n</think>\n\n{call}\n{call}")


@pytest.mark.parametrize("think_token", [None, TOKENIZER.token_id("aba")])
def test_a_grammar_lets_glm_open_its_reasoning_after_a_line_break(think_token):
    grammar = reply_grammar(reply_format("glm45", [], "possible"), ToolChoice(), "start: /[0-9]/", think_token)
    assert allows(grammar, f"\n{'aba' if think_token else '<think>'}Hm.</think>\n1")


def test_the_template_chooses_among_the_formats_that_share_a_parsers_name():
    assert choose_tool_format("mistral", "[TOOL_CALLS][ARGS]").name == "mistral_v11"
    assert choose_tool_format("hermes", "[TOOL_CALLS][ARGS]").name == "hermes"


def chat_processor(source, parser="auto"):
    template = ChatTemplate(JsonConfig({"bos_token": "<s>", "eos_token": "</s>"}), source)
    processor = InputProcessor(TOKENIZER, template, VOCAB, 10**6, frozenset([2]), SamplingParams(), random.Random(0))
    return ChatProcessor.create(processor, parser)


def history(calls, ids=("toolu_01", "toolu_02"), content=""):
    made = [tool_call(call_id, *call) for call_id, call in zip(ids, calls, strict=False)]
    results = [{"role": "tool", "tool_call_id": call["id"], "content": f"R{index}"} for index, call in enumerate(made)]
    return [{"role": "user", "content": "Q"}, {"role": "assistant", "content": content, "tool_calls": made}, *results]


def template_with(call_text, before="", tools="{{ tools | length }}"):
    """Returns a template that writes each earlier call as `call_text`, in which `c` is the call."""
    calls = "{% for c in m.tool_calls %}" + call_text + "{% endfor %}"
    return (
        tools
        + "{% for m in messages %}"
        + before
        + "|{{ m.content or '' }}{{ m.tool_call_id }}"
        + calls
        + "{% endfor %}"
    )


def render(source, parser, messages):
    return chat_processor(source, parser).render(Conversation(messages=messages, tools=[WEATHER, CLOCK])).text


def test_parallel_calls_go_back_one_at_a_time_to_a_template_that_refuses_them():
    refusal = "{% if m.tool_calls and m.tool_calls | length > 1 %}{{ raise_exception('one call') }}{% endif %}"
    source = template_with("{{ c.function.name }}{{ c.function.arguments | tojson }}", before=refusal)
    question, calls, first_result, second_result = history(CALLS)
    prompt = render(source, "llama3_json", [question, calls, second_result, first_result])
    assert prompt == f"2|Q|weather{ARGUMENTS}|R0toolu_01|clock{{}}|R1toolu_02"

    processor = chat_processor(source, "llama3_json")
    conversation = Conversation(messages=[question], tools=[WEATHER, CLOCK])
    choice = ToolChoice([WEATHER, CLOCK], required=True)
    request, _ = processor.create_request(conversation, SamplingParams(), choice, None, add_special_tokens=False)
    assert allows(request.grammar.lark, processor.tool_format.format_calls(CALLS[:1]))
    assert not allows(request.grammar.lark, processor.tool_format.format_calls(CALLS))


def test_a_template_that_writes_calls_but_lists_no_tools_is_taught_its_own_format():
    source = template_with("{{ c.function.name + '<｜tool▁sep｜>' + c.function.arguments }}", tools="")
    system, *rest = render(source, "auto", history(CALLS[:1])).split("|")[1:]
    assert json.dumps(WEATHER) in system and "<｜tool▁call▁begin｜>function_name<｜tool▁sep｜>" in system
    assert rest == ["Q", f"weather<｜tool▁sep｜>{ARGUMENTS}", "R0toolu_01"]


def test_calls_go_into_the_content_of_a_template_that_lists_tools_but_writes_no_calls():
    source = "{{ tools | length }}{% for m in messages %}|{{ m.role }}:{{ m.content }}{% endfor %}"
    assert render(source, "granite", history(CALLS)) == f"2|user:Q|assistant:{REPLIES['granite']}|tool:R0|tool:R1"


def test_earlier_calls_get_the_ids_that_their_model_expects():
    source = template_with("{{ c.id }}{{ c.function.arguments | tojson }}")
    kimi_ids = render(source, "kimi_k2", history(CALLS)).split("|")[-2:]
    assert kimi_ids == ["R0functions.weather:0", "R1functions.clock:1"]

    *_, calls, foreign, own = render(source, "mistral", history(CALLS, ["toolu_01", "a1B2c3D4e"])).split("|")
    assert own == "R1a1B2c3D4e" and foreign[2:].isalnum() and len(foreign[2:]) == 9 and calls.startswith(foreign[2:])


def test_gpt_oss_gets_its_reasoning_back_beside_a_call():
    source = template_with("{{ m.thinking }}{{ c.function.arguments | tojson }}")
    question, call, result = history(CALLS[1:], content="Wait.")
    messages = [question, call | {"reasoning_content": "Hm."}, result]
    assert render(source, "harmony", messages) == "2|Q|Hm.\nWait.{}|R0toolu_01"


def test_a_prompt_that_ends_with_the_closing_tag_lets_the_reply_begin_with_a_line_break():
    form = replace(reply_format("glm45"), reasoning_state="closed")
    assert read(form, ["\nSunny."]) == ("", "Sunny.", [])
    assert allows(reply_grammar(form, ToolChoice([WEATHER, CLOCK], required=True), None), f"\n{REPLIES['glm45']}")


@pytest.mark.parametrize(
    ("name", "reply"),
    [
        ("granite", '<tool_call>[{"name": "clock", "arguments": {}}]'),
        ("mistral", '[TOOL_CALLS] [{"name": "clock", "arguments": {}}]'),
        ("llama3_json", '<|python_tag|>{"name": "clock", "parameters": {}}'),
    ],
)
def test_a_call_may_open_in_the_other_way_that_its_model_is_known_to_write(name, reply):
    form = reply_format(name)
    assert read_in_any_chunking(form, reply) == ("", "", CALLS[1:])
    for choice in ToolChoice([CLOCK]), ToolChoice([CLOCK], required=True):
        grammar = reply_grammar(form, choice, None)
        assert allows(grammar, reply) and not allows(grammar, reply.replace("clock", "other"))


def test_a_grammar_allows_escaped_characters_in_arguments_but_not_half_of_a_surrogate_pair():
    form = reply_format("hermes")
    grammar = reply_grammar(form, ToolChoice([WEATHER], required=True), None)
    verdicts = [
        allows(grammar, form.tool_format.format_calls([("weather", json.dumps({"city": city}))]))
        for city in ("Tromsø", "\N{CLOUD WITH RAIN}", "\ud83c")
    ]
    assert verdicts == [True, True, False]


def test_an_argument_between_tags_carries_only_the_definitions_that_it_refers_to():
    definitions = {f"D{index}": POINT | {"description": "x" * 1000} for index in range(60)}
    definitions["D0"] = {"type": "array", "items": {"$ref": "#/$defs/D0"}}
    properties = {"a": {"$ref": "#/$defs/D0"}}
    properties |= {f"p{name}": {"type": "array", "items": {"$ref": f"#/$defs/{name}"}} for name in definitions}
    function = {"name": "f", "parameters": {"properties": properties, "$defs": definitions}, "strict": True}
    grammar = reply_grammar(reply_format("qwen3_coder", [function]), ToolChoice([function], required=True), None)
    assert allows(grammar, qwen_call("[[], [[]]]")) and not allows(grammar, qwen_call("[1]"))

    properties |= {f"q{index}": {"type": "array", "items": {"$ref": "#"}} for index in range(500)}
    with pytest.raises(EngineError, match="the limit is 131072"):
        reply_grammar(reply_format("qwen3_coder", [function]), ToolChoice([function], required=True), None)


KEYWORDS = ["type", "properties", "required", "a", "anyOf", "allOf", "enum", "const", "$ref", "pattern", "x-guidance"]
WORDS = st.sampled_from(["a", "string", "null", "object", "#", "#/properties/a", "(?=", 1, None, True])
ANY_SCHEMA = st.recursive(
    WORDS, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYWORDS), inner, max_size=3)
)


@seeded
@given(ANY_SCHEMA, st.dictionaries(st.sampled_from(KEYWORDS), ANY_SCHEMA, max_size=1), st.booleans())
def test_a_malformed_schema_never_breaks_the_parser_and_at_worst_is_refused(schema, top_level, strict):
    function = {"name": "f", "parameters": {"properties": {"a": schema}} | top_level, "strict": strict}
    form = reply_format("qwen3_coder", [function])
    ((_, arguments),) = read(form, [qwen_call("1")])[2]
    assert json.loads(arguments) in ({"a": 1}, {"a": "1"})
    with suppress(EngineError):
        GRAMMAR_COMPILER.start(reply_grammar(form, ToolChoice([function], required=True), None))

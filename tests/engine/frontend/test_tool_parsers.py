"""The parsing of reasoning content and tool calls from a streamed reply, and the grammars that enforce calls."""

import json
from dataclasses import replace
from itertools import chain

import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine import EngineError
from engine.frontend.events import ReasoningDelta, TextDelta
from engine.frontend.grammar_matcher import GrammarCompiler
from engine.frontend.tokenizer import Tokenizer
from engine.frontend.tool_parsers import TOOL_FORMATS, detect_tool_format
from engine.frontend.tool_parsers.ernie import ERNIE
from engine.frontend.tool_parsers.harmony import HARMONY
from engine.frontend.tool_parsers.hermes import HERMES
from engine.frontend.tool_parsers.history import adapt_to_template
from engine.frontend.tool_parsers.llama3_json import LLAMA3_JSON
from engine.frontend.tool_parsers.reply_parser import ReplyFormat, ReplyParser
from engine.frontend.tool_parsers.template_support import TemplateSupport
from engine.frontend.tool_parsers.tool_choice import ToolChoice, reply_grammar
from tests.engine.checkpoints import VOCAB
from tests.engine.vocabularies import DEFINITIONS
from tests.regression.specs import seeded

TOOLS = ("f", "g")
QWEN = ReplyFormat(HERMES, "possible", TOOLS)
LLAMA = ReplyFormat(LLAMA3_JSON, "none", TOOLS)
THINKING_ERNIE = ReplyFormat(ERNIE, "open", TOOLS)
F = '<tool_call>\n{"name": "f", "arguments": {"a": [1, {"b": "}"}]}}\n</tool_call>'
F_CALL = ("f", '{"a": [1, {"b": "}"}]}')


def read(form, pieces):
    parser, reasoning, content, calls = ReplyParser(form), [], [], []
    for event in chain(*map(parser.push, pieces), parser.push("", last=True)):
        if isinstance(event, ReasoningDelta):
            reasoning.append(event.text)
        elif isinstance(event, TextDelta):
            content.append(event.text)
        else:
            if event.name is not None:
                calls.append((event.name, ""))
            assert event.index == len(calls) - 1 and (event.call_id is None) == (event.name is None)
            calls[-1] = calls[-1][0], calls[-1][1] + event.arguments
    return "".join(reasoning), "".join(content), calls


@pytest.mark.parametrize(
    ("form", "text", "expected"),
    [
        (QWEN, "", ("", "", [])),
        (QWEN, " Plain <b>text</b> <tool_cal \n", ("", " Plain <b>text</b> <tool_cal \n", [])),
        (QWEN, "<think>\nHm.\n\nSo.\n</think>\n\n  Yes.", ("Hm.\n\nSo.", "  Yes.", [])),
        (QWEN, "<think>\n\n</think>\n\nYes.", ("", "Yes.", [])),
        (QWEN, "<think>\nCut </thi", ("Cut </thi", "", [])),
        (QWEN, "Write <think>x</think>", ("", "Write <think>x</think>", [])),
        (QWEN, f"<think>Perhaps {F}</think>No.", (f"Perhaps {F}", "No.", [])),
        (QWEN, F, ("", "", [F_CALL])),
        (QWEN, f"<think>Hm.</think>\nSure.\n\n{F}\n{F}\n", ("Hm.", "Sure.", [F_CALL] * 2)),
        (QWEN, '<tool_call>{"arguments": {"a": 1}, "name": "g"}</tool_call>', ("", "", [("g", '{"a": 1}')])),
        (QWEN, '<tool_call>{"name": "g"}</tool_call>', ("", "", [("g", "{}")])),
        (QWEN, '<tool_call>{"name": "g", "arguments": "{\\"a\\": 1}"}</tool_call>', ("", "", [("g", '{"a": 1}')])),
        (QWEN, '<tool_call>[{"name": "f"}, {"name": "g"}]</tool_call>', ("", "", [("f", "{}"), ("g", "{}")])),
        (
            QWEN,
            '<tool_call>{"name":"f","arguments":{"a":"\\"</tool_call>"}}',
            ("", "", [("f", '{"a":"\\"</tool_call>"}')]),
        ),
        (QWEN, '<tool_call>{"name": "f", "arguments": {"a": 1}</tool_call>', ("", "", [("f", '{"a": 1}')])),
        (QWEN, '<tool_call>{"name": "f", "arguments": {"a": "cu', ("", "", [("f", '{"a": "cu')])),
        (QWEN, 'So <tool_call>{"name": "f", "argu', ("", 'So <tool_call>{"name": "f", "argu', [])),
        (QWEN, F.replace('"f"', '"other"'), ("", F.replace('"f"', '"other"'), [])),
        (QWEN, f"<tool_call>oops</tool_call>{F}", ("", "<tool_call>oops</tool_call>", [F_CALL])),
        (QWEN, F[:-4], ("", "", [F_CALL])),
        (replace(QWEN, calls_only=True), f"{F}\n{F[:20]}", ("", "", [F_CALL])),
        (replace(QWEN, tools=()), F, ("", F, [])),
        (replace(QWEN, reasoning_state="none"), "<think>x</think>", ("", "<think>x</think>", [])),
        (replace(QWEN, structured=True), f"[{F}]", ("", f"[{F}]", [])),
        (replace(QWEN, structured=True), f"{F}\n{F}", ("", "", [F_CALL] * 2)),
        (LLAMA, '{"name": "f", "parameters": {"a": 1}}', ("", "", [("f", '{"a": 1}')])),
        (
            LLAMA,
            '{"name": "f", "parameters": {}}; {"name": "g", "parameters": {}}',
            ("", "", [("f", "{}"), ("g", "{}")]),
        ),
        (LLAMA, '{"type": "function", "name": "f", "parameters": {"a": 1}}', ("", "", [("f", '{"a": 1}')])),
        (LLAMA, '{"name": "f", "age": 3}', ("", '{"name": "f", "age": 3}', [])),
        (LLAMA, ' [1] See {"name": "f"}', ("", ' [1] See {"name": "f"}', [])),
        (THINKING_ERNIE, "Hm.\n</think>\n<response>\nYes.\nNo.\n</response>\n", ("Hm.", "Yes.\nNo.", [])),
        (THINKING_ERNIE, f"Hm.\n</think>\n\n{F}\n\n{F}\n", ("Hm.", "", [F_CALL] * 2)),
        (THINKING_ERNIE, f"Hm.</think><response>Wait.</response>\n{F}", ("Hm.", "Wait.", [F_CALL])),
    ],
)
def test_a_reply_parses_the_same_whole_by_character_and_split_anywhere(form, text, expected):
    for pieces in [text], text, *([text[:cut], text[cut:]] for cut in range(len(text))):
        assert read(form, pieces) == expected


FRAGMENTS = [*'{}[]",;\\< \né', "<think>", "</think>", "<response>", "</response>", "<tool_call>", "</tool_call>"]
FRAGMENTS += ['{"name": "f", "arguments": {', '{"name": "g"', '"parameters": ', F]


@seeded
@given(
    form=st.sampled_from([QWEN, LLAMA, THINKING_ERNIE, replace(QWEN, structured=True)]),
    text=st.lists(st.sampled_from(FRAGMENTS), max_size=14).map("".join),
    size=st.integers(1, 20),
)
def test_any_text_parses_the_same_however_it_is_split(form, text, size):
    assert read(form, [text[start : start + size] for start in range(0, len(text), size)]) == read(form, [text])


@seeded
@given(
    st.sampled_from(list(TOOL_FORMATS.values())),
    st.lists(st.dictionaries(st.from_regex(r"\w{1,9}", fullmatch=True), st.text()), min_size=1, max_size=3),
)
def test_calls_are_read_back_as_a_tool_format_spells_them(tool_format, arguments):
    calls = [("f", json.dumps(values, ensure_ascii=False)) for values in arguments]
    if tool_format is HARMONY:  # a call ends its reply
        calls = calls[:1]
    parameters = {"f": {"additionalProperties": {"type": "string"}}}
    reply_format = ReplyFormat(tool_format, tools=TOOLS, parameters=parameters)
    assert read(reply_format, tool_format.format_calls(calls)) == ("", "", calls)


def test_text_and_arguments_are_streamed_without_delay():
    parser = ReplyParser(QWEN)
    assert parser.push("Let me see. <tool") == [TextDelta("Let me see.")]
    (call,) = parser.push('_call>{"name": "f", "arguments": {"a": "Pa')
    assert (call.name, call.arguments) == ("f", '{"a": "Pa')


def test_events_keep_the_order_of_the_reply():
    reasoning, before, first_call, between, second_call = ReplyParser(QWEN).push(
        f"<think>Hm.</think>One.{F}Two.{F}", last=True
    )
    assert (reasoning, before, between) == (ReasoningDelta("Hm."), TextDelta("One."), TextDelta("Two."))
    assert (first_call.index, second_call.index) == (0, 1) and first_call.call_id != second_call.call_id


@pytest.mark.parametrize(
    ("template", "tool_format"),
    [
        ('{{ "<tool_call>\\n{\\"name\\": N, \\"arguments\\": A}" }}', HERMES),
        ('<response></response><tool_call>{"name": "N", "arguments": A}', ERNIE),
        ("<|start_header_id|>ipython<|end_header_id|>", LLAMA3_JSON),
        ("<tool_call>{{ call.name }}<arg_key>{{ call.arguments }}", TOOL_FORMATS["glm45"]),
        ("<tool_call>{{ call.name }}<arg_key>K</arg_key><arg_value>", TOOL_FORMATS["glm47"]),
        ('<tool_call><function=N><parameter=K> "arguments"', TOOL_FORMATS["qwen3_coder"]),
        ("<｜tool▁sep｜>{{ call.name }} ```json", TOOL_FORMATS["deepseek_v3"]),
        ("{{ call.name }}<｜tool▁sep｜>", TOOL_FORMATS["deepseek_v31"]),
        ("<|start_of_role|> <|tool_call|>", TOOL_FORMATS["granite"]),
        ("<|tool_calls_section_begin|>", TOOL_FORMATS["kimi_k2"]),
        ("<|channel|>commentary <|call|>", HARMONY),
        ("ipython <function={{ call.name }}>", None),
        ("ipython [{{ call.name + '(' }}", None),
        ("[TOOL_CALLS]", TOOL_FORMATS["mistral"]),
        ("[TOOL_CALLS]{{ call.name }}[ARGS]", TOOL_FORMATS["mistral_v11"]),
    ],
)
def test_the_tool_format_is_detected_from_the_template(template, tool_format):
    assert detect_tool_format(template) == tool_format


def test_a_template_without_tool_support_gets_the_tools_as_message_content():
    call = {"function": {"name": "f", "arguments": {"a": [1, {"b": "}"}]}}}
    history = [{"role": "assistant", "content": "So.", "tool_calls": [call]}, {"role": "tool", "content": "7"}]
    system, called, result = adapt_to_template(
        [{"role": "system", "content": "Be brief."}, *history], [{"name": "f"}], HERMES, TemplateSupport()
    )
    assert system["content"].startswith("Be brief.\n\n") and '{"name": "f"}' in system["content"]
    assert called == {"role": "assistant", "content": f"So.\n{F}"}
    assert result == {"role": "user", "content": "<tool_response>\n7\n</tool_response>"}


TOKENIZER = Tokenizer(DEFINITIONS["byte-level"])
GRAMMAR_COMPILER = GrammarCompiler(TOKENIZER, VOCAB, [2])
NUMBER = {"name": "f", "parameters": {"properties": {"a": {"type": "integer"}}, "required": ["a"]}}
AUTO, REQUIRED = ToolChoice([NUMBER, {"name": "g"}]), ToolChoice([NUMBER, {"name": "g"}], required=True)


def allows(grammar, text):
    matcher = GRAMMAR_COMPILER.start(grammar)
    for token in TOKENIZER.encode(text, add_special_tokens=False):
        if matcher.is_over or not int.from_bytes(matcher.allowed([]), "little") >> token & 1:
            return False
        matcher.advance(token)
    return not matcher.error and bool(matcher.allowed([2])[0] & 4)


@pytest.mark.parametrize("tool_format", TOOL_FORMATS.values(), ids=TOOL_FORMATS)
def test_a_grammar_allows_the_calls_that_were_offered_and_no_others(tool_format):
    def verdicts(offer, content=None):
        grammar = reply_grammar(ReplyFormat(tool_format), offer, content)
        return {name for name, text in texts.items() if allows(grammar, text)}

    f, g = ("f", '{"a": 1}'), ("g", "{}")
    calls = {"f": [f], "both": [f, g], "wrong type": [("f", '{"a": "x"}')], "made up": [("g", '{"a": 1}')]}
    texts = {name: tool_format.format_calls(each) for name, each in (calls | {"unknown": [("h", "{}")]}).items()}
    answer_header = "<|channel|>final<|message|>" if tool_format is HARMONY else ""
    texts |= {"words": f"{answer_header}No.", "digits": f"{answer_header}12", "cut": texts["f"][:-1]}
    offered = {"f"} if tool_format is HARMONY else {"f", "both"}  # in Harmony, a call ends its reply
    assert verdicts(REQUIRED) == offered
    assert verdicts(replace(REQUIRED, parallel=False)) == {"f"}
    assert verdicts(AUTO) == offered | {"words", "digits"}
    assert verdicts(AUTO, "start: /[0-9]+/") == offered | {"digits"}


@pytest.mark.parametrize(
    ("reasoning_state", "allowed"),
    [
        ("none", {"1"}),
        ("possible", {"1", "<think>a<b</think>\n\n1"}),
        ("open", {"<think>a<b</think>\n\n1", "x</think>1"}),
    ],
)
def test_a_grammar_does_not_constrain_the_reasoning(reasoning_state, allowed):
    grammar = reply_grammar(ReplyFormat(HERMES, reasoning_state), ToolChoice(), "start: /[0-9]/")
    texts = "1", "<think>a<b</think>\n\n1", "x</think>1", "<think>1", "<think></think>x", "x</think></think>1"
    assert {text for text in texts if allows(grammar, text)} == allowed


def test_if_the_think_tag_is_a_token_only_that_token_opens_the_reasoning():
    grammar = reply_grammar(ReplyFormat(HERMES, "possible"), ToolChoice(), "start: /[0-9]/", TOKENIZER.token_id("aba"))
    assert allows(grammar, "aba..</think>1") and not allows(grammar, "<think>..</think>1")


def test_only_a_strict_function_is_refused_for_a_keyword_that_cannot_be_enforced():
    function = {"name": "f", "parameters": {"properties": {"a": {"type": "array", "uniqueItems": True}}}}
    assert allows(
        reply_grammar(LLAMA, ToolChoice([function], True), None), LLAMA3_JSON.format_calls([("f", '{"a": [1, 2]}')])
    )
    with pytest.raises(EngineError, match="uniqueItems"):
        GRAMMAR_COMPILER.start(reply_grammar(LLAMA, ToolChoice([function | {"strict": True}], True), None))

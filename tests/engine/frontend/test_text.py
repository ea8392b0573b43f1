"""Detokenising, stop strings and chat templates."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine import EngineError
from engine.config import JsonConfig
from engine.frontend.chat_template import ChatTemplate
from engine.frontend.detokenizer import Detokenizer
from engine.frontend.stop_strings import StopFilter
from engine.frontend.tokenizer import Tokenizer
from tests.engine.vocabularies import DEFINITIONS, byte_tokens
from tests.regression.specs import seeded

TOKENIZERS = {kind: Tokenizer(definition) for kind, definition in DEFINITIONS.items()}
each_kind = pytest.mark.parametrize("tokenizer", TOKENIZERS.values(), ids=TOKENIZERS)
texts = st.text("ab \né中🙂\N{REPLACEMENT CHARACTER}", max_size=12)
HELLO = [{"role": "user", "content": "<é>"}]


def pieces(tokenizer, prompt, tokens):
    detokenizer = Detokenizer(tokenizer, prompt)
    return [*map(detokenizer.push, tokens), detokenizer.flush()]


@each_kind
@seeded
@given(prompt=texts.filter(bool), text=texts, data=st.data())
def test_pieces_join_to_the_text_with_special_tokens_anywhere(tokenizer, prompt, text, data):
    context = tokenizer.encode(prompt)
    tokens = tokenizer.encode(f"{prompt}\n{text}")[len(context) :]
    tokens.insert(data.draw(st.integers(0, len(tokens))), data.draw(st.sampled_from([0, 1, 2, 999])))
    assert "".join(pieces(tokenizer, context, tokens)) == f"\n{text}"


@seeded
@given(st.lists(st.sampled_from([0x61, 0x20, 0xE4, 0xB8, 0xAD, 0xF0, 0x9F, 0xFF]), max_size=40).map(bytes))
def test_invalid_bytes_decode_as_they_do_all_at_once(data):
    assert "".join(pieces(TOKENIZERS["byte-level"], [1], byte_tokens(data))) == data.decode(errors="replace")


@each_kind
def test_a_character_is_emitted_once_its_last_byte_arrives(tokenizer):
    assert pieces(tokenizer, [1], byte_tokens("中🙂".encode())) == ["", "", "中", "", "", "", "🙂", ""]


@each_kind
def test_output_that_ends_within_a_character_ends_with_one_replacement(tokenizer):
    assert "".join(pieces(tokenizer, [1], byte_tokens("中🙂".encode()[:4]))) == "中\N{REPLACEMENT CHARACTER}"


@each_kind
def test_output_completes_a_character_that_the_prompt_began(tokenizer):
    tokens = byte_tokens("é中!".encode())
    assert "".join(pieces(tokenizer, tokens[:3], tokens[3:])) == "中!"


@each_kind
def test_a_stray_byte_spoils_no_character_after_it(tokenizer):
    tokens = byte_tokens("中".encode() + b"\xff" + "文字".encode())
    assert "".join(pieces(tokenizer, [1], tokens)) == "中\N{REPLACEMENT CHARACTER}文字"


@each_kind
def test_endless_invalid_bytes_are_not_held_back(tokenizer):
    *streamed, rest = pieces(tokenizer, [1], byte_tokens(b"\xff" * 500))
    assert len(rest) < 4 and "".join(streamed) + rest == "\N{REPLACEMENT CHARACTER}" * 500


def test_the_first_output_keeps_its_leading_space():
    tokenizer = TOKENIZERS["byte-fallback"]
    bos, word = tokenizer.encode("a")
    assert pieces(tokenizer, [bos, word], [word]) == [" a", ""]


@seeded
@given(st.lists(st.text("abc", max_size=4), max_size=8), st.lists(st.text("abc", min_size=1, max_size=4), max_size=3))
def test_no_part_of_a_stop_string_leaks_however_the_text_is_cut(parts, stops):
    text, stop_filter, shown = "".join(parts), StopFilter(stops), ""
    ends = (end for end in range(len(text) + 1) if text[:end].endswith(tuple(stops)))
    end = next(ends, None)
    stop = None if end is None else max(filter(text[:end].endswith, stops), key=len)
    for part in parts:
        shown += stop_filter.push(part)
        if stop_filter.matched:
            break
    assert (shown + stop_filter.flush(), stop_filter.matched) == (text[: end - len(stop)] if stop else text, stop)


def test_only_what_could_become_a_stop_string_is_held_back():
    stop_filter = StopFilter(["END"])
    assert [stop_filter.push(part) for part in ("an E", "N", "E", "!")] == ["an ", "", "EN", "E!"]


def test_padding_and_truncation_meant_for_training_are_ignored():
    truncation = {"max_length": 3, "stride": 0, "strategy": "LongestFirst", "direction": "Right"}
    definition = json.dumps(json.loads(DEFINITIONS["byte-level"]) | {"truncation": truncation})
    assert Tokenizer(definition).encode("xyzxyz") == [1, *byte_tokens(b"xyzxyz")]


def test_a_marker_is_text_even_where_the_tokeniser_calls_it_special():
    tokenizer = Tokenizer(DEFINITIONS["byte-level"].replace("<pad>", "<think>"))
    assert pieces(tokenizer, [1], [0, 1]) == ["<think>", "", ""]


def render(template, messages=HELLO, **variables):
    config = JsonConfig({"chat_template": template, "eos_token": {"content": "</s>"}})
    return ChatTemplate(config).render(messages, variables)


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{{ messages[0].content }}{{ eos_token }}", "<é></s>"),
        ("{{ messages[0] | tojson }}", '{"role": "user", "content": "<é>"}'),
        ("  {% if add_generation_prompt %}\nyes\n  {% endif %}\n", "yes\n"),
        ("{% for i in range(9) %}{{ i }}{% break %}{% endfor %}", "0"),
        ("{% generation %}kept{% endgeneration %}", "kept"),
        ("{{ strftime_now('%Y') | int > 2000 }} {{ tools is none }} {{ enable_thinking }}", "True True False"),
        ([{"name": "tool_use", "template": "no"}, {"name": "default", "template": "yes"}], "yes"),
    ],
)
def test_templates_get_the_same_functions_and_filters_as_in_transformers(template, expected):
    assert render(template, enable_thinking=False) == expected


def test_a_request_with_tools_uses_the_tool_use_template():
    named = [{"name": "default", "template": "plain"}, {"name": "tool_use", "template": "{{ tools }}"}]
    assert render(named, tools=[7]) == "[7]"


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "^this checkpoint has no chat template"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{% if %}", "chat template failed"),
        ("{{ 'a'.index('b') }}", "substring not found"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.clear() }}", "unsafe"),
        ("{% for i in range(10 ** 9) %}{% endfor %}", "too big"),
    ],
)
def test_a_template_that_fails_or_leaves_its_sandbox_is_an_error(template, message):
    with pytest.raises(EngineError, match=message):
        render(template)


@pytest.mark.parametrize("messages", ["Hello", [], ["Hello"], [{"content": "x"}], [{"role": "user", "content": None}]])
def test_a_malformed_conversation_is_refused(messages):
    with pytest.raises(EngineError, match="expected"):
        render("x", messages)

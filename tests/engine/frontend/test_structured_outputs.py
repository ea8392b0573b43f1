"""Structured output from `LLM`. The model has random weights, so only the grammar can make its output valid."""

import json
import re

import jsonschema
import pytest

from engine import LLM, EngineError, SamplingParams, StructuredOutputsParams
from tests.engine.api_helpers import all_pages_are_free, edit_json, greedy
from tests.engine.checkpoints import REAL_MODEL
from tests.engine.vocabularies import DEFINITIONS, byte_tokens

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 4},
        "marks": {"type": "array", "items": {"$ref": "#/$defs/mark"}, "minItems": 2, "maxItems": 3},
        "kind": {"enum": ["é", None, 3]},
    },
    "required": ["name", "marks", "kind"],
    "additionalProperties": False,
    "$defs": {"mark": {"type": "integer", "minimum": -5, "maximum": 120}},
}
# It compiles, but after its first token there are too many ways to go on.
WIDE = {"anyOf": [{"type": "object", "properties": {f"{name}{i}": {} for i in range(750)}} for name in "abc"]}


def sample(llm, params=None, **form):
    asked = {"n": 8, "seed": 1, "max_tokens": 200} | (params or {})
    outputs = llm.generate("x", SamplingParams(structured_outputs=StructuredOutputsParams(**form), **asked))[0].outputs
    assert {output.finish_reason for output in outputs} == {"stop"} and all_pages_are_free(llm)
    return [output.text for output in outputs]


@pytest.mark.parametrize("schema", [SCHEMA, "\N{BYTE ORDER MARK}" + json.dumps(SCHEMA, indent=2)], ids=["dict", "text"])
def test_json_fits_its_schema_and_is_compact(llm, schema):
    texts = sample(llm, json=schema)
    for text in texts:
        jsonschema.validate(json.loads(text), SCHEMA)
        assert not re.search(r"\s", re.sub(r'"(\\.|[^"\\])*"', "", text))
    assert len(set(texts)) == 8


def test_white_space_can_be_allowed(llm):
    space, schema = {"logit_bias": {byte_tokens(b" ")[0]: 100}}, {"const": [1, 2]}
    assert set(sample(llm, space, json=schema)) == {"[1,2]"}
    assert set(sample(llm, space, json=schema, whitespace_pattern=" ?")) == {"[ 1 , 2 ]"}


def test_json_object_gives_a_json_object(llm):
    closing = {"logit_bias": dict.fromkeys(byte_tokens(b'"}'), 8)}
    assert all(isinstance(json.loads(text), dict) for text in sample(llm, closing, json_object=True))


@pytest.mark.parametrize(
    ("form", "pattern"),
    [
        ({"regex": r"\d{3}/[中🙂]{2}\w"}, r"[0-9]{3}/[中🙂]{2}[0-9A-Za-z_]"),
        ({"choice": ["yes", 'a "b"\n', "中", "</s>"]}, 'yes|a "b"\n|中|</s>'),
        ({"grammar": 'start: "(" item ")"\nitem: /[ab]/ | start'}, r"\(+[ab]\)+"),
        ({"grammar": '\N{BYTE ORDER MARK}root ::= "<" x ">"\r\nx ::= [a-c]{2}\r\n'}, "<[a-c]{2}>"),
    ],
    ids=lambda value: next(iter(value)),
)
@pytest.mark.parametrize("vocabulary", DEFINITIONS)
def test_the_output_follows_a_regex_a_choice_or_a_grammar(folder, vocabulary, form, pattern):
    (folder / "tokenizer.json").write_text(DEFINITIONS[vocabulary])
    with LLM(folder, threads=1) as llm:
        texts = sample(llm, {"n": 24, "temperature": 100}, **form)
    assert all(re.fullmatch(pattern, text) for text in texts) and len(set(texts)) >= 4


def test_long_forced_text_comes_out_whole(folder):
    edit_json(folder / "config.json", max_position_embeddings=2048)
    text = "aba 中🙂é</s>" * 60
    with LLM(folder, threads=1) as llm:
        assert sample(llm, {"n": 1, "max_tokens": None}, choice=[text]) == [text]


def test_the_paddle_backend_follows_a_grammar(checkpoint):
    with LLM(checkpoint(), backend="paddle") as llm:
        assert all(re.fullmatch("[0-9]{3}", text) for text in sample(llm, regex="[0-9]{3}"))


def test_an_output_ends_only_where_its_grammar_allows(llm):
    eager = {"logit_bias": {2: 100}}
    assert set(sample(llm, eager, regex="x{3,}")) == {"xxx"}
    assert set(sample(llm, eager | {"min_tokens": 5}, regex="x{3,}")) == {"xxxxx"}
    assert set(sample(llm, {"min_tokens": 5, "ignore_eos": True}, regex="x{3}")) == {"xxx"}


def test_preemption_and_batching_do_not_change_the_output(checkpoint, llm):
    expected = sample(llm, json=SCHEMA)
    with LLM(checkpoint(), dtype="float32", block_size=4, num_gpu_blocks_override=30, threads=1) as small:
        assert sample(small, json=SCHEMA) == expected and small._engine.scheduler.preemptions


@pytest.mark.parametrize("count", [500, 1000])
def test_a_schema_may_have_as_many_optional_properties_as_the_limit_says(llm, count):
    properties = {f"property_{number}": {"type": "boolean"} for number in range(count)}
    schema = {"type": "object", "properties": properties, "additionalProperties": False}
    for text in sample(llm, {"n": 4, "max_tokens": 240, "logit_bias": {byte_tokens(b"}")[0]: -2}}, json=schema):
        assert json.loads(text).keys() <= properties.keys()


def test_a_grammar_that_fails_during_generation_ends_only_its_own_output(llm):
    wide = SamplingParams(structured_outputs=StructuredOutputsParams(json=WIDE))
    failed, other = (output.outputs[0] for output in llm.generate(["x", "x"], [wide, greedy()]))
    assert failed.finish_reason == "error" and "max is 8000" in failed.stop_reason
    assert other == llm.generate("x", greedy())[0].outputs[0] and all_pages_are_free(llm)


@pytest.mark.parametrize(
    ("form", "message"),
    [
        ({}, "found none"),
        ({"regex": "a", "json_object": True}, "found json_object, regex"),
        ({"regex": "("}, "invalid regex"),
        ({"json": {"type": "string", "pattern": "(?!a)b"}}, r"invalid regex '\(\?!a\)b': look-around.* not supported$"),
        ({"regex": r"[^\s\S]"}, "no token of the model's vocabulary can come next"),
        ({"json": {"$ref": "#"}}, "may refer to itself with no way out"),
        ({"regex": ""}, "cannot be used"),
        ({"regex": 5}, "expected a string"),
        ({"regex": "\ud800"}, "not valid Unicode"),
        ({"choice": []}, "choice is empty"),
        ({"choice": "ab"}, "expected a list"),
        ({"grammar": "start: missing"}, "missing"),
        ({"grammar": "nonsense"}, "not GBNF either"),
        ({"grammar": "x ::= y\n" * 1001}, "more than 1000 GBNF rules"),
        ({"json": "{"}, "not JSON"),
        ({"json": "[]"}, "expected a JSON object"),
        ({"json": {"type": "array", "uniqueItems": True}}, 'used: Unimplemented keys: ."uniqueItems".$'),
        ({"json": {"type": "integer", "minimum": 2, "maximum": 1}}, "nsatisfiable"),
        ({"json": {"$ref": "other.json"}}, "cannot be used"),
        ({"json": {"x-guidance": 1}}, "x-guidance is 1"),
        ({"json": {"description": "x" * 2**17}}, "the limit is 131072"),
        ({"json": {"anyOf": [{"required": list(map(str, range(1001)))}]}}, "more than 1000 properties"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_an_invalid_constraint_is_refused(llm, form, message):
    with pytest.raises(EngineError, match=message):
        sample(llm, **form)


@pytest.mark.full
def test_a_real_model_that_expects_spaces_still_fills_in_compact_json():
    schema = {"properties": {"name": {"type": "string"}, "city": {"type": "string"}}, "required": ["name", "city"]}
    form = StructuredOutputsParams(json=schema | {"type": "object", "additionalProperties": False})
    question = 'Ada lives in Paris. Reply as {"name": "...", "city": "..."}'
    with LLM(REAL_MODEL, threads=1) as llm:
        (output,) = llm.chat([{"role": "user", "content": question}], greedy(30, structured_outputs=form))
    assert output.outputs[0].text == '{"name":"Ada","city":"Paris"}'

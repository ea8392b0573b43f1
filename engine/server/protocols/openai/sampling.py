"""Translates a request body's fields into SamplingParams and a Grammar."""

from dataclasses import fields, replace
from typing import Any

from msgspec.structs import asdict

from engine.config import SamplingParams
from engine.config.field_errors import FieldError, errors_for_field
from engine.config.sampling import StructuredOutputsParams
from engine.frontend.grammar import Grammar
from engine.frontend.grammar_leniency import lenient_schema
from engine.server.protocols.openai.bodies import GenerationBody, ResponseFormat

# Every other field of SamplingParams has the same name and meaning in a request body.
_TRANSLATED_FIELDS = ("max_tokens", "logprobs", "structured_outputs")
_COPIED_FIELDS = [field.name for field in fields(SamplingParams) if field.name not in _TRANSLATED_FIELDS]
# In OpenAI's API a top_p of 0 keeps only the likeliest token. SamplingParams needs a value above 0 for that.
_SMALLEST_TOP_P = 1e-30


def requested_max_tokens(body: GenerationBody) -> int | None:
    if body.max_completion_tokens is not None:
        return body.max_completion_tokens
    return body.max_tokens


def to_sampling_params(body: GenerationBody, defaults: SamplingParams, **overrides: Any) -> SamplingParams:
    """`overrides` are the fields that each route works out in its own way, such as `max_tokens` and `logprobs`."""
    if body.best_of not in (None, 1, body.n):
        raise FieldError("best_of is not supported; ask for `n` choices with logprobs, and pick one", "best_of")
    if body.prompt_logprobs is not None and body.stream:
        raise FieldError("prompt_logprobs cannot be streamed; leave out either it or stream", "prompt_logprobs")

    values: dict[str, Any] = {}
    for name in _COPIED_FIELDS:
        value = getattr(body, name)
        if value is not None:
            values[name] = value
    if body.top_p == 0:
        values["top_p"] = _SMALLEST_TOP_P
    if body.stop is not None:
        stops = [body.stop] if isinstance(body.stop, str) else body.stop
        values["stop"] = [stop for stop in stops if stop]
    values.update(overrides)

    try:
        return replace(defaults, **values)
    except FieldError as error:
        if error.field == "max_tokens" and body.max_completion_tokens is not None:
            error.field = "max_completion_tokens"
        raise


def to_grammar(body: GenerationBody) -> Grammar | None:
    """Returns the grammar that `response_format`, `structured_outputs` or a `guided_` field asks for."""
    constraints = _requested_constraints(body)
    if not constraints:
        return None
    field_names = list(constraints)
    if len(field_names) > 1:
        raise FieldError(f"{' and '.join(field_names)} each constrain the output; give only one", field_names[-1])

    field_name = field_names[0]
    arguments = {"whitespace_pattern": body.guided_whitespace_pattern, **constraints[field_name]}
    with errors_for_field(field_name):
        return Grammar.from_params(StructuredOutputsParams(**arguments), field_name)


def _requested_constraints(body: GenerationBody) -> dict[str, dict[str, Any]]:
    """Returns, for each field of the body that constrains the output, the arguments of its StructuredOutputsParams."""
    candidates: dict[str, dict[str, Any]] = {
        "structured_outputs": asdict(body.structured_outputs) if body.structured_outputs else {},
        "guided_json": {"json": body.guided_json},
        "guided_regex": {"regex": body.guided_regex},
        "guided_choice": {"choice": body.guided_choice},
        "guided_grammar": {"grammar": body.guided_grammar},
        "response_format": _response_format_arguments(body.response_format),
    }
    constraints = {}
    for field_name, arguments in candidates.items():
        given_arguments = {name: value for name, value in arguments.items() if value is not None}
        if given_arguments:
            constraints[field_name] = given_arguments
    return constraints


def _response_format_arguments(response_format: ResponseFormat | None) -> dict[str, Any]:
    if response_format is None or response_format.type == "text":
        return {}
    json_schema = response_format.json_schema
    if (response_format.type == "json_schema") != (json_schema is not None):
        message = "response_format takes a json_schema if, and only if, its type is json_schema"
        raise FieldError(message, "response_format.json_schema")
    if json_schema is None or json_schema.schema is None:
        return {"json_object": True}
    return {"json": json_schema.schema if json_schema.strict else lenient_schema(json_schema.schema)}

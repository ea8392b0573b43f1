"""From a body's fields to SamplingParams and a grammar."""

from dataclasses import fields, replace
from typing import Any, NamedTuple

from msgspec.structs import asdict

from engine.config import SamplingParams
from engine.config.field_errors import FieldError, errors_for_field
from engine.config.sampling import StructuredOutputsParams
from engine.frontend.grammar import to_lark
from engine.server.protocols.openai.bodies import Generation

# The same in a body as in SamplingParams.
_DIRECT = {field.name for field in fields(SamplingParams)} - {"max_tokens", "logprobs", "structured_outputs"}


class Grammar(NamedTuple):
    lark: str
    field: str  # the one to blame


def token_limit(body: Generation) -> int | None:
    return body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens


def sampling_params(body: Generation, defaults: SamplingParams, **settled: Any) -> SamplingParams:
    if body.best_of not in (None, 1, body.n):
        raise FieldError("best_of is not supported; ask for `n` choices with logprobs, and pick one", "best_of")
    given: dict[str, Any] = {name: value for name in _DIRECT if (value := getattr(body, name)) is not None}
    if body.top_p == 0:  # OpenAI's way of keeping only the likeliest token
        given["top_p"] = 1e-30
    if body.stop is not None:
        given["stop"] = [stop for stop in ([body.stop] if isinstance(body.stop, str) else body.stop) if stop]
    if body.prompt_logprobs is not None and body.stream:
        raise FieldError("prompt_logprobs cannot be streamed", "prompt_logprobs")
    try:
        return replace(defaults, **given | settled)
    except FieldError as error:
        if error.field == "max_tokens" and body.max_completion_tokens is not None:
            error.field = "max_completion_tokens"
        raise


def content_grammar(body: Generation) -> Grammar | None:
    asked = {name: form for name, form in _forms(body).items() if any(value is not None for value in form.values())}
    if len(asked) > 1:
        raise FieldError(f"{' and '.join(asked)} each give the output a form; keep one", list(asked)[-1])
    for name, form in asked.items():
        with errors_for_field(name):
            given = {key: value for key, value in form.items() if value is not None}
            structure = StructuredOutputsParams(**{"whitespace_pattern": body.guided_whitespace_pattern, **given})
            return Grammar(to_lark(structure), name)
    return None


def _forms(body: Generation) -> dict[str, dict[str, Any]]:
    forms: dict[str, dict[str, Any]] = {
        "structured_outputs": asdict(body.structured_outputs) if body.structured_outputs else {},
        "guided_json": {"json": body.guided_json},
        "guided_regex": {"regex": body.guided_regex},
        "guided_choice": {"choice": body.guided_choice},
        "guided_grammar": {"grammar": body.guided_grammar},
    }
    if (wanted := body.response_format) and wanted.type != "text":
        if (wanted.type == "json_schema") != (wanted.json_schema is not None):
            message = "response_format takes a json_schema if, and only if, its type is json_schema"
            raise FieldError(message, "response_format.json_schema")
        schema = wanted.json_schema.schema if wanted.json_schema else None
        forms["response_format"] = {"json_object": True} if schema is None else {"json": schema}
    return forms

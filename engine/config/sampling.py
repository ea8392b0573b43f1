"""SamplingParams says how a request chooses its tokens and when it ends. docs/engine.md describes each field."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

from engine.config.errors import EngineError, check_choice, check_integer, check_number
from engine.config.field_errors import FieldError

DEFAULT_MAX_TOKENS = 16
MAX_COMPLETIONS = 4096
# Where logprobs cross a network, at most this many of the likeliest tokens are reported for one position.
MAX_LOGPROBS = 20

_CONSTRAINT_FIELDS = ("json", "json_object", "regex", "choice", "grammar")


@dataclass(frozen=True, kw_only=True)
class StructuredOutputsParams:
    """A constraint on the output. Give exactly one of `json`, `json_object`, `regex`, `choice` and `grammar`."""

    json: Mapping[str, Any] | str | None = None  # a JSON Schema
    json_object: bool = False
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None  # in Lark or GBNF
    whitespace_pattern: str | None = None  # a regex for the white space between JSON's tokens; none by default

    def __post_init__(self) -> None:
        values = vars(self)  # the dataclass is frozen, so checked values are stored through its dict
        if self.json_object is None:
            values["json_object"] = False
        values["json_object"] = _check_flag("json_object", self.json_object)

        given = [name for name in _CONSTRAINT_FIELDS if values[name] is not None and values[name] is not False]
        if len(given) != 1:
            found = ", ".join(given) or "none"
            raise EngineError(f"structured outputs take one of {', '.join(_CONSTRAINT_FIELDS)}; found {found}")

        for name in "regex", "grammar", "whitespace_pattern":
            if not isinstance(values[name], str | None):
                raise EngineError(f"{name} is {values[name]!r:.80}; expected a string")
        if self.choice is not None:
            values["choice"] = tuple(_check_strings("choice", self.choice))
            if not self.choice:
                raise EngineError("choice is empty; expected at least one string")
        if self.json is not None:
            values["json"] = _check_json_schema(self.json)


@dataclass(kw_only=True, slots=True)
class SamplingParams:
    """The sampling parameters of one request, with vLLM's names. A bad value raises an error that names its field.

    The fields may be changed. A request takes a copy, whose values are checked again.
    """

    n: int = 1
    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0  # 0 and -1 keep every token
    min_p: float = 0.0
    seed: int | None = None
    max_tokens: int | None = DEFAULT_MAX_TOKENS  # None generates to the end of the context
    min_tokens: int = 0
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] | None = None
    bad_words: Sequence[str] | None = None
    logprobs: int | None = None  # how many of the likeliest tokens to report; -1 is the whole vocabulary
    prompt_logprobs: int | None = None
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    structured_outputs: StructuredOutputsParams | None = None
    truncate_prompt_tokens: int | None = None  # keeps the prompt's last tokens; -1 keeps as many as fit
    thinking_token_budget: int | None = None  # the most tokens of reasoning content in a chat reply; -1 is no limit

    def __post_init__(self) -> None:
        for name, check in _FIELD_CHECKS.items():
            try:
                setattr(self, name, check(name, getattr(self, name)))
            except EngineError as error:
                raise FieldError(str(error), name) from None
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise FieldError(f"min_tokens is {self.min_tokens}, but max_tokens is only {self.max_tokens}", "min_tokens")

    def clone(self) -> Self:
        """Returns a checked copy, which shares no list or mapping with the original."""
        return replace(self)


def _check_truncation(name: str, value: object) -> int | None:
    if value == 0:
        raise EngineError(f"{name} is 0; expected at least 1, or -1 for as many as fit")
    return _check_optional_integer(name, value, minimum=-1)


def _check_optional_integer(name: str, value: object, minimum: int) -> int | None:
    if value is None:
        return None
    return check_integer(name, value, minimum)


def _check_flag(name: str, value: object) -> bool:
    check_choice(name, value, (False, True))
    return bool(value)


def _check_list(name: str, value: object) -> list[Any]:
    if value is None:
        return []
    if not isinstance(value, Iterable) or isinstance(value, str):
        raise EngineError(f"{name} is {value!r:.80}; expected a list")
    return list(value)


def _check_strings(name: str, value: object) -> list[str]:
    strings = _check_list(name, value)
    if not all(isinstance(string, str) and string for string in strings):
        raise EngineError(f"{name} is {value!r:.80}; expected strings that are not empty")
    return strings


def _check_stop(name: str, value: object) -> list[str]:
    if isinstance(value, str):
        value = [value]
    return _check_strings(name, value)


def _check_stop_token_ids(name: str, value: object) -> list[int]:
    return [check_integer("a stop token id", token, 0) for token in _check_list(name, value)]


def _check_logit_bias(name: str, value: object) -> dict[int, float]:
    if value is None:
        return {}
    if not isinstance(value, Mapping):
        raise EngineError(f"{name} is {value!r:.80}; expected {{token id: bias}}")
    checked = {}
    for token, bias in value.items():
        token_id = check_integer(f"a token id in {name}", token, 0)
        checked[token_id] = check_number(f"{name}[{token}]", bias, -100, 100)
    return checked


def _check_structured_outputs(name: str, value: object) -> StructuredOutputsParams | None:
    if not isinstance(value, StructuredOutputsParams | None):
        raise EngineError(f"{name} is {value!r:.80}; expected a StructuredOutputsParams")
    return value


def _check_json_schema(value: object) -> dict[str, Any]:
    """Returns a copy of a schema that was given as a mapping or as JSON text."""
    try:
        text = value if isinstance(value, str) else json.dumps(value, allow_nan=False)
        schema = json.loads(text.removeprefix("\N{BYTE ORDER MARK}"))
    except (TypeError, ValueError, RecursionError) as error:
        raise EngineError(f"the schema is not JSON: {error}") from None
    if not isinstance(schema, dict):
        raise EngineError(f"the schema is {schema!r:.80}; expected a JSON object")
    return schema


# Each check takes a field's name and value, and returns the value to store. A list or a mapping is copied, so that
# the caller's later changes to it cannot reach a running request.
_FIELD_CHECKS: dict[str, Callable[[str, Any], object]] = {
    "n": partial(check_integer, minimum=1, maximum=MAX_COMPLETIONS),
    "temperature": partial(check_number, minimum=0, maximum=1e6),
    "top_p": partial(check_number, minimum=0, maximum=1, exclusive_minimum=True),
    "top_k": partial(check_integer, minimum=-1),
    "min_p": partial(check_number, minimum=0, maximum=1),
    "seed": partial(_check_optional_integer, minimum=-(2**63)),
    "max_tokens": partial(_check_optional_integer, minimum=1),
    "min_tokens": partial(check_integer, minimum=0),
    "stop": _check_stop,
    "stop_token_ids": _check_stop_token_ids,
    "ignore_eos": _check_flag,
    "presence_penalty": partial(check_number, minimum=-2, maximum=2),
    "frequency_penalty": partial(check_number, minimum=-2, maximum=2),
    "repetition_penalty": partial(check_number, minimum=1e-6, maximum=1e6),
    "logit_bias": _check_logit_bias,
    "bad_words": _check_strings,
    "logprobs": partial(_check_optional_integer, minimum=-1),
    "prompt_logprobs": partial(_check_optional_integer, minimum=-1),
    "include_stop_str_in_output": _check_flag,
    "skip_special_tokens": _check_flag,
    "structured_outputs": _check_structured_outputs,
    "truncate_prompt_tokens": _check_truncation,
    "thinking_token_budget": partial(_check_optional_integer, minimum=-1),
}

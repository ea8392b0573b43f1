"""SamplingParams: how a request chooses its tokens and when it ends."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from engine.config.errors import EngineError, check_choice, check_integer, check_number
from engine.config.field_errors import FieldError

MAX_COMPLETIONS = 4096
MAX_LOGPROBS = 20  # of the likeliest tokens at one position, where they must cross a network


@dataclass(frozen=True, kw_only=True)
class StructuredOutputsParams:
    """The form that an output must have. Give one of the first five."""

    json: Mapping[str, Any] | str | None = None  # a JSON Schema
    json_object: bool = False
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None  # Lark or GBNF
    whitespace_pattern: str | None = None  # what may stand between the tokens of JSON; by default nothing

    def __post_init__(self) -> None:
        vars(self)["json_object"] = _flag("json_object", False if self.json_object is None else self.json_object)
        forms = ("json", "json_object", "regex", "choice", "grammar")
        given = [name for name in forms if vars(self)[name] is not None and vars(self)[name] is not False]
        if len(given) != 1:
            raise EngineError(f"structured outputs take one of {', '.join(forms)}; found {', '.join(given) or 'none'}")
        for name in "regex", "grammar", "whitespace_pattern":
            if not isinstance(vars(self)[name], str | None):
                raise EngineError(f"{name} is {vars(self)[name]!r:.80}; expected a string")
        if self.choice is not None:
            vars(self)["choice"] = _strings("choice", self.choice)
            if not self.choice:
                raise EngineError("choice is empty; expected at least one string")
        if self.json is not None:
            vars(self)["json"] = _schema(self.json)


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    n: int = 1
    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0  # 0 and -1 keep every token
    min_p: float = 0.0
    seed: int | None = None
    max_tokens: int | None = 16  # None goes on to the end of the context
    min_tokens: int = 0
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] | None = None
    logprobs: int | None = None  # how many of the likeliest tokens to report; -1 is the whole vocabulary
    prompt_logprobs: int | None = None
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    structured_outputs: StructuredOutputsParams | None = None

    def __post_init__(self) -> None:
        for name, check in _CHECKS.items():
            try:
                vars(self)[name] = check(name, vars(self)[name])
            except EngineError as error:
                raise FieldError(str(error), name) from None
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise FieldError(f"min_tokens is {self.min_tokens}, but max_tokens is only {self.max_tokens}", "min_tokens")


def _optional_integer(name: str, value: object, least: int) -> int | None:
    return None if value is None else check_integer(name, value, least)


def _flag(name: str, value: object) -> bool:
    check_choice(name, value, (False, True))
    return bool(value)


def _items(name: str, value: object) -> tuple[Any, ...]:
    if value is None:
        return ()
    if not isinstance(value, Iterable) or isinstance(value, str):
        raise EngineError(f"{name} is {value!r:.80}; expected a list")
    return tuple(value)


def _strings(name: str, value: object) -> tuple[str, ...]:
    strings = _items(name, value)
    if not all(isinstance(string, str) and string for string in strings):
        raise EngineError(f"{name} is {value!r:.80}; expected strings that are not empty")
    return strings


def _bias(name: str, value: object) -> dict[int, float]:
    if not isinstance(value, Mapping | None):
        raise EngineError(f"{name} is {value!r:.80}; expected {{token id: bias}}")
    return {
        check_integer(f"a token id in {name}", token, 0): check_number(f"{name}[{token}]", bias, -100, 100)
        for token, bias in (value or {}).items()
    }


def _structure(name: str, value: object) -> StructuredOutputsParams | None:
    if not isinstance(value, StructuredOutputsParams | None):
        raise EngineError(f"{name} is {value!r:.80}; expected a StructuredOutputsParams")
    return value


def _schema(value: object) -> dict[str, Any]:
    try:
        text = value if isinstance(value, str) else json.dumps(value, allow_nan=False)
        schema = json.loads(text.removeprefix("\N{BYTE ORDER MARK}"))
    except (TypeError, ValueError, RecursionError) as error:
        raise EngineError(f"the schema is not JSON: {error}") from None
    if not isinstance(schema, dict):
        raise EngineError(f"the schema is {schema!r:.80}; expected a JSON object")
    return schema


# Each gives the value to keep: a copy, so that a caller's later edit cannot reach a running request.
_CHECKS: dict[str, Callable[[str, Any], object]] = {
    "n": partial(check_integer, least=1, most=MAX_COMPLETIONS),
    "temperature": partial(check_number, least=0, most=1e6),
    "top_p": partial(check_number, least=0, most=1, above=True),
    "top_k": partial(check_integer, least=-1),
    "min_p": partial(check_number, least=0, most=1),
    "seed": partial(_optional_integer, least=-(2**63)),
    "max_tokens": partial(_optional_integer, least=1),
    "min_tokens": partial(check_integer, least=0),
    "stop": lambda name, value: _strings(name, [value] if isinstance(value, str) else value),
    "stop_token_ids": lambda name, value: tuple(check_integer("a stop token id", t, 0) for t in _items(name, value)),
    "ignore_eos": _flag,
    "presence_penalty": partial(check_number, least=-2, most=2),
    "frequency_penalty": partial(check_number, least=-2, most=2),
    "repetition_penalty": partial(check_number, least=1e-6, most=1e6),
    "logit_bias": _bias,
    "logprobs": partial(_optional_integer, least=-1),
    "prompt_logprobs": partial(_optional_integer, least=-1),
    "include_stop_str_in_output": _flag,
    "skip_special_tokens": _flag,
    "structured_outputs": _structure,
}

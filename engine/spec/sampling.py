"""SamplingParams: how a request chooses its tokens and when it ends."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from engine.spec.errors import EngineError, check_choice, check_integer, check_number

MAX_COMPLETIONS = 4096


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

    def __post_init__(self) -> None:
        check_integer("n", self.n, 1, MAX_COMPLETIONS)
        check_number("temperature", self.temperature, 0, 1e6)
        check_number("top_p", self.top_p, 0, 1, above=True)
        check_integer("top_k", self.top_k, -1)
        check_number("min_p", self.min_p, 0, 1)
        check_number("presence_penalty", self.presence_penalty, -2, 2)
        check_number("frequency_penalty", self.frequency_penalty, -2, 2)
        check_number("repetition_penalty", self.repetition_penalty, 1e-6, 1e6)
        check_choice("ignore_eos", self.ignore_eos, (False, True))
        check_integer("min_tokens", self.min_tokens, 0)
        for name, least in ("seed", -(2**63)), ("max_tokens", 1), ("logprobs", -1), ("prompt_logprobs", -1):
            if vars(self)[name] is not None:
                check_integer(name, vars(self)[name], least)
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise EngineError(f"min_tokens is {self.min_tokens}, but max_tokens is only {self.max_tokens}")
        self._copy_collections()

    def _copy_collections(self) -> None:
        """Copies, so that a caller's later edit cannot reach a running request."""
        stop = _items("stop", [self.stop] if isinstance(self.stop, str) else self.stop)
        if not all(isinstance(string, str) and string for string in stop):
            raise EngineError(f"stop is {self.stop!r}; expected strings that are not empty")
        ids = [check_integer("a stop token id", token, 0) for token in _items("stop_token_ids", self.stop_token_ids)]
        if not isinstance(self.logit_bias, Mapping | None):
            raise EngineError(f"logit_bias is {self.logit_bias!r}; expected {{token id: bias}}")
        bias = {
            check_integer("a token id in logit_bias", token, 0): check_number(f"logit_bias[{token}]", value, -100, 100)
            for token, value in (self.logit_bias or {}).items()
        }
        vars(self).update(stop=stop, stop_token_ids=tuple(ids), logit_bias=bias)


def _items(name: str, value: object) -> tuple[object, ...]:
    if value is None:
        return ()
    if not isinstance(value, Iterable):
        raise EngineError(f"{name} is {value!r}; expected a list")
    return tuple(value)

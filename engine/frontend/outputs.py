"""What a request gives back."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

FinishReason = Literal["stop", "length", "error"]


@dataclass(frozen=True, slots=True)
class Logprob:
    logprob: float
    rank: int  # 1 is the likeliest token; equally likely tokens share a rank


Logprobs = Mapping[int, Logprob]


@dataclass(frozen=True)
class CompletionOutput:
    """One of a request's `n` completions, or in a stream, what is new of it."""

    index: int
    text: str
    token_ids: list[int]
    logprobs: list[Logprobs] | None
    finish_reason: FinishReason | None
    stop_reason: str | int | None  # the entry of `stop` or `stop_token_ids` that ended it, or the error's text


@dataclass(frozen=True)
class RequestMetrics:
    """Seconds on the clock of `time.perf_counter`."""

    arrival_time: float
    first_token_time: float
    finished_time: float


@dataclass(frozen=True)
class RequestOutput:
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[Logprobs | None] | None
    outputs: list[CompletionOutput]
    num_cached_tokens: int
    metrics: RequestMetrics

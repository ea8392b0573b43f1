"""What the engine core gives back for a request. The Python API returns these types as they are."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

FinishReason = Literal["stop", "length", "error"]


@dataclass(frozen=True, slots=True)
class Logprob:
    logprob: float
    rank: int  # 1 is the likeliest token; equally likely tokens share a rank
    decoded_token: str | None = field(default=None, compare=False)  # only the Python API fills this in


# The logprobs at one position, by token id.
Logprobs = Mapping[int, Logprob]


@dataclass(frozen=True)
class CompletionOutput:
    """One of a request's `n` completions. In a stream, it holds only what is new since the last output."""

    index: int
    text: str
    token_ids: list[int]
    logprobs: list[Logprobs] | None
    finish_reason: FinishReason | None
    stop_reason: str | int | None  # the entry of `stop` or `stop_token_ids` that ended it, or the error's text
    cumulative_logprob: float | None = None  # the sum over all of the completion's tokens so far, if it has logprobs


@dataclass(frozen=True)
class PromptInfo:
    """What is known about a prompt once it has been computed."""

    cached_tokens: int  # how many of its tokens were found in the prefix cache
    logprobs: list[Logprobs | None] | None  # if they were asked for; the first token has None
    vector: bytes = b""  # a pooling model's output, as float32 values


@dataclass(frozen=True)
class CompletionStats:
    """What a server's metrics and usage need to know about a completion that has finished."""

    queue_seconds: float  # from its arrival in the engine core until it first ran
    prefill_seconds: float  # from then until its first token
    decode_seconds: float  # from then until its last token
    num_output_tokens: int
    num_reasoning_tokens: int


@dataclass(frozen=True)
class RequestMetrics:
    """The times of a request, in seconds on the clock of `time.perf_counter`."""

    arrival_time: float
    first_token_time: float
    finished_time: float


@dataclass(frozen=True)
class RequestOutput:
    """The result of one prompt."""

    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[Logprobs | None] | None
    outputs: list[CompletionOutput]
    num_cached_tokens: int
    metrics: RequestMetrics


@dataclass(frozen=True)
class EmbeddingOutput:
    embedding: list[float]


@dataclass(frozen=True)
class EmbeddingRequestOutput:
    """The result of one text that was embedded."""

    prompt_token_ids: list[int]
    outputs: EmbeddingOutput


@dataclass(frozen=True)
class ScoringOutput:
    score: float


@dataclass(frozen=True)
class ScoringRequestOutput:
    """The result of one document that was scored against a query."""

    prompt_token_ids: list[int]
    outputs: ScoringOutput

"""What the HTTP process and the step loop say to each other."""

from typing import Any

import msgspec

from engine.runtime.outputs import CompletionOutput, Logprobs
from engine.runtime.transfer.messages import Traffic
from engine.spec import SamplingParams
from engine.spec.budget import Role


class Join(msgspec.Struct, tag=True):
    """The first order. It holds the key, which a command line would show to every user."""

    role: Role
    key: bytes
    timeout: float
    listener: int | None  # the descriptor of a prefill node's KV port
    max_queue_length: int


class Submit(msgspec.Struct, tag=True):
    job: int
    prompts: list[list[int]]
    params: SamplingParams
    source: tuple[str, int] | None = None  # as in a Request


class Abort(msgspec.Struct, tag=True):
    job: int


class Load(msgspec.Struct):
    running: int
    waiting: int
    pages: int
    held_pages: int
    preemptions: int
    steps: int
    draft_rounds: int = 0
    drafted: int = 0
    accepted: int = 0
    traffic: Traffic = msgspec.field(default_factory=Traffic)


class Ready(msgspec.Struct, tag=True):
    """The model is loaded. With this, the HTTP process checks and tokenises requests itself."""

    tokenizer: str | None
    template: dict[str, Any] | None
    vocab_size: int
    max_model_len: int
    eos_tokens: frozenset[int]
    defaults: SamplingParams
    max_num_seqs: int
    backend: str
    load: Load


class Failed(msgspec.Struct, tag=True):
    """The step loop's last word."""

    message: str
    bad_input: bool


class Refused(msgspec.Struct, tag=True):
    job: int
    message: str
    field: str | None


class Unfetched(msgspec.Struct, tag=True):
    """The prefill node did not give the KV of one of a job's prompts."""

    job: int
    message: str
    status: int


class Opening(msgspec.Struct, array_like=True):
    """What is known of a prompt once it has been computed."""

    cached_tokens: int
    logprobs: list[Logprobs | None] | None


class News(msgspec.Struct, array_like=True):
    """What one prompt's completions have gained: any number of tokens each."""

    job: int
    prompt: int
    outputs: list[CompletionOutput]
    opening: Opening | None  # with a prompt's first news


class Report(msgspec.Struct, tag=True):
    news: list[News]
    load: Load


Order = Join | Submit | Abort
Notice = Ready | Failed | Refused | Unfetched | Report

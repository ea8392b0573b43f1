"""What the HTTP process and the step loop say to each other."""

from typing import Any

import msgspec

from engine.config import SamplingParams
from engine.config.budget import Role
from engine.frontend.outputs import CompletionOutput, Logprobs
from engine.kv_transfer.messages import TransferStats


class InitCore(msgspec.Struct, tag=True):
    """The first order. It holds the key, which a command line would show to every user."""

    role: Role
    key: bytes
    timeout: float
    listener: int | None  # the descriptor of a prefill node's KV port
    max_queue_length: int


class AddRequest(msgspec.Struct, tag=True):
    job: int
    prompts: list[list[int]]
    params: SamplingParams
    prefill_address: tuple[str, int] | None = None  # as in an EngineRequest


class AbortRequest(msgspec.Struct, tag=True):
    job: int


class SchedulerStats(msgspec.Struct):
    running: int
    waiting: int
    pages: int
    held_pages: int
    preemptions: int
    steps: int
    draft_rounds: int = 0
    drafted: int = 0
    accepted: int = 0
    transfer_stats: TransferStats = msgspec.field(default_factory=TransferStats)


class CoreReady(msgspec.Struct, tag=True):
    """The model is loaded. With this, the HTTP process checks and tokenises requests itself."""

    tokenizer: str | None
    template: dict[str, Any] | None
    vocab_size: int
    max_model_len: int
    eos_tokens: frozenset[int]
    defaults: SamplingParams
    max_num_seqs: int
    backend: str
    load: SchedulerStats


class CoreFailed(msgspec.Struct, tag=True):
    """The step loop's last word."""

    message: str
    bad_input: bool


class RequestRejected(msgspec.Struct, tag=True):
    job: int
    message: str
    field: str | None


class KVFetchFailed(msgspec.Struct, tag=True):
    """The prefill node did not give the KV of one of a job's prompts."""

    job: int
    message: str
    status: int


class PromptInfo(msgspec.Struct, array_like=True):
    """What is known of a prompt once it has been computed."""

    cached_tokens: int
    logprobs: list[Logprobs | None] | None


class OutputDelta(msgspec.Struct, array_like=True):
    """What one prompt's completions have gained: any number of tokens each."""

    job: int
    prompt: int
    outputs: list[CompletionOutput]
    prompt_info: PromptInfo | None  # with a prompt's first news


class StepOutputs(msgspec.Struct, tag=True):
    deltas: list[OutputDelta]
    load: SchedulerStats


CoreRequest = InitCore | AddRequest | AbortRequest
CoreResponse = CoreReady | CoreFailed | RequestRejected | KVFetchFailed | StepOutputs

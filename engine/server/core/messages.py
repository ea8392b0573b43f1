"""The messages between the API server's process and the engine core's process.

A `request_id` in them is a number that EngineCoreClient gives to one HTTP request, which may have several prompts.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import msgspec

from engine.config import PoolingConfig, SamplingParams
from engine.config.budget import Role
from engine.config.lora import LoRARequest
from engine.config.vision import ImageConfig
from engine.frontend.output_processor import EngineRequest
from engine.frontend.outputs import CompletionOutput, CompletionStats, PromptInfo
from engine.kv_transfer.messages import TransferStats

# From the API server to the engine core.


class InitCore(msgspec.Struct, tag=True):
    """The first message. It carries the transfer key, which a command line would show to every user of the host."""

    role: Role
    transfer_key: bytes
    transfer_timeout: float
    kv_listener_fd: int | None  # the file descriptor of a prefill node's KV port
    max_queue_length: int
    log_level: str
    lora_modules: Sequence[LoRARequest] = ()  # these are loaded before the core is ready


class FurtherPrompt(msgspec.Struct, array_like=True):
    """The fields in which the EngineRequests of one HTTP request differ."""

    prompt: list[int]
    seed: int
    max_tokens: int
    second_segment: int


class AddRequest(msgspec.Struct, tag=True):
    """The EngineRequests of one HTTP request, one for each of its prompts.

    They share their sampling parameters and their grammar, which may be large, so only the first is sent whole.
    """

    request_id: int
    first: EngineRequest
    further_prompts: list[FurtherPrompt]

    @classmethod
    def pack(cls, request_id: int, engine_requests: Sequence[EngineRequest]) -> "AddRequest":
        first, *others = engine_requests
        further_prompts = [
            FurtherPrompt(other.prompt, other.seed, other.max_tokens, other.second_segment) for other in others
        ]
        return cls(request_id, replace(first, prompt_text=None), further_prompts)

    def unpack(self) -> list[EngineRequest]:
        return [self.first, *(replace(self.first, **msgspec.structs.asdict(other)) for other in self.further_prompts)]


class AbortRequest(msgspec.Struct, tag=True):
    request_id: int


class UpdateWeights(msgspec.Struct, tag=True):
    """Earlier requests finish on the old weights, and later ones wait for the new. WeightsUpdated is the reply."""

    folder: str


CoreRequest = InitCore | AddRequest | AbortRequest | UpdateWeights


# From the engine core to the API server.


class SchedulerStats(msgspec.Struct, kw_only=True):
    """The state of the engine core, for /metrics. The fields from `preemptions` on count from the core's start."""

    running: int = 0
    waiting: int = 0
    pages: int = 0
    held_pages: int = 0
    preemptions: int = 0
    steps: int = 0
    draft_rounds: int = 0
    draft_tokens: int = 0
    accepted_draft_tokens: int = 0
    transfer_stats: TransferStats = msgspec.field(default_factory=TransferStats)


class CoreReady(msgspec.Struct, tag=True):
    """The model is loaded. The message has all that the API server needs to check and tokenise requests itself."""

    tokenizer: str | None  # the text of tokenizer.json
    template: dict[str, Any] | None  # ChatTemplate.settings
    vocab_size: int
    max_model_len: int
    eos_tokens: frozenset[int]
    defaults: SamplingParams
    max_num_seqs: int
    backend: str
    stats: SchedulerStats
    pooling: PoolingConfig | None = None
    image_config: ImageConfig | None = None


class CoreFailed(msgspec.Struct, tag=True):
    """The engine core cannot go on. This is its last message."""

    message: str
    bad_input: bool  # the cause is the user's model or flags


class RequestRejected(msgspec.Struct, tag=True):
    """A request's grammar could not be compiled."""

    request_id: int
    message: str
    field: str | None


class KVFetchFailed(msgspec.Struct, tag=True):
    """The prefill node did not send the KV of one of a request's prompts."""

    request_id: int
    message: str
    status: int  # the HTTP status for the client


class OutputDelta(msgspec.Struct, array_like=True):
    """What the completions of one prompt have gained. Each may have gained any number of tokens."""

    request_id: int
    prompt_index: int
    outputs: list[CompletionOutput]
    prompt_info: PromptInfo | None  # only a prompt's first delta has it
    finished: list[CompletionStats] = []  # one for each of the outputs that has a `finish_reason`


class StepOutputs(msgspec.Struct, tag=True):
    """The results of one step. An idle engine core sends this too, with no deltas, as its heartbeat."""

    deltas: list[OutputDelta]
    stats: SchedulerStats


class WeightsUpdated(msgspec.Struct, tag=True):
    error: str | None  # says why the old weights are still serving


CoreResponse = CoreReady | CoreFailed | RequestRejected | KVFetchFailed | StepOutputs | WeightsUpdated

"""The messages between a prefill node and a decode node.

Each node sends a Handshake. The decode node then sends a KVRequest, and gets KVChunks or a KVRefusal. The `tag` and
`name` arguments below are what goes on the wire, so changing one needs a new version in `transport.GREETING`.
"""

from dataclasses import dataclass
from typing import Annotated, Literal

import msgspec

from engine.config.sampling import MAX_LOGPROBS
from engine.frontend.outputs import Logprobs

Count = Annotated[int, msgspec.Meta(ge=0)]
LogprobCount = Annotated[int, msgspec.Meta(ge=0, le=MAX_LOGPROBS)]
Status = Literal[400, 429, 502]  # the HTTP status with which the decode node answers its client


class TransferError(Exception):
    """A transfer has failed. The message calls the other node "it", and the caller adds which node that is."""

    def __init__(self, message: str, status: Status = 502) -> None:
        super().__init__(message)
        self.status = status


class Handshake(msgspec.Struct, tag="Hello"):
    """Carries the settings on which the two nodes must agree. See `KVCodec.fingerprint`."""

    fingerprint: dict[str, str] = msgspec.field(name="facts")


class KVRequest(msgspec.Struct, tag="Ask"):
    """Asks for the KV of every token of a prompt but the last, which the decode node computes itself."""

    prompt: list[int]
    num_local_tokens: Count = msgspec.field(name="held")  # leading tokens that the decode node has; whole pages
    prompt_logprobs: LogprobCount | None = msgspec.field(name="scores")  # as in SamplingParams
    priority: int = 0
    cache_salt: str | None = None


class KVChunk(msgspec.Struct, tag="Part"):
    """Goes with a payload that holds the KV of the next `num_tokens` tokens. Only the last chunk may end mid-page."""

    num_tokens: Count = msgspec.field(default=0, name="tokens")
    prompt_logprobs: list[Logprobs | None] = msgspec.field(default_factory=list, name="scores")
    # Only the last chunk has this: the number of tokens that came from the prefill node's prefix cache.
    num_cached_tokens: Count | None = msgspec.field(default=None, name="cached")

    @property
    def is_last(self) -> bool:
        return self.num_cached_tokens is not None


class KVRefusal(msgspec.Struct, tag="Refusal"):
    """Says why the prefill node will not compute the prompt."""

    message: str
    status: Status


@dataclass
class TransferStats:
    """A node's totals since it started, for its metrics."""

    transfers: int = 0  # completed transfers
    failures: int = 0
    tokens: int = 0  # tokens whose KV was sent or received
    bytes: int = 0
    prompt_tokens: int = 0  # on a prefill node, the tokens of the completed transfers' prompts
    cached_tokens: int = 0  # those of `prompt_tokens` that came from the prefix cache

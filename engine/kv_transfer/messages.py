"""The messages between a prefill node and a decode node.

Each node sends a Handshake. The decode node then sends a KVRequest, and gets KVChunks or a KVRefusal. Tags and field
names are part of the protocol, so changing one needs a new version in `transport.GREETING`.
"""

from dataclasses import dataclass
from typing import Annotated, Literal

import msgspec

from engine.config.sampling import MAX_LOGPROBS
from engine.frontend.outputs import Logprobs

Count = Annotated[int, msgspec.Meta(ge=0)]
Status = Literal[400, 429, 502]  # what the client is to be told


class TransferError(Exception):
    def __init__(self, message: str, status: Status = 502) -> None:
        super().__init__(message)
        self.status = status


class Handshake(msgspec.Struct, tag="Hello"):
    fingerprint: dict[str, str] = msgspec.field(name="facts")


class KVRequest(msgspec.Struct, tag="Ask"):
    """For the KV of all of a prompt but its last token."""

    prompt: list[int]
    held: Count  # leading tokens, in whole pages, that the decode node has
    scores: Annotated[int, msgspec.Meta(ge=0, le=MAX_LOGPROBS)] | None  # the request's prompt_logprobs


class KVChunk(msgspec.Struct, tag="Part"):
    """The frame's payload is the rows of the next `tokens` tokens. Only the last KVChunk may end within a page."""

    tokens: Count = 0
    scores: list[Logprobs | None] = msgspec.field(default_factory=list)
    cached: Count | None = None  # marks the last KVChunk: the tokens that the prefill node's own cache gave


class KVRefusal(msgspec.Struct, tag="Refusal"):
    message: str
    status: Status


@dataclass
class TransferStats:
    """What a node counts of all this, since it started."""

    transfers: int = 0  # that were completed
    failures: int = 0
    tokens: int = 0
    bytes: int = 0
    prompt_tokens: int = 0  # that a prefill node was asked for,
    cached_tokens: int = 0  # and those of them that its prefix cache gave

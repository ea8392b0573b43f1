"""What two nodes say. Each sends a Hello; the decode node then sends an Ask, and gets Parts or a Refusal."""

from dataclasses import dataclass
from typing import Annotated, Literal

import msgspec

from engine.runtime.outputs import Logprobs
from engine.spec.sampling import MAX_LOGPROBS

Count = Annotated[int, msgspec.Meta(ge=0)]
Status = Literal[400, 429, 502]  # what the client is to be told


class TransferError(Exception):
    def __init__(self, message: str, status: Status = 502) -> None:
        super().__init__(message)
        self.status = status


class Hello(msgspec.Struct, tag=True):
    facts: dict[str, str]


class Ask(msgspec.Struct, tag=True):
    """For the KV of all of a prompt but its last token."""

    prompt: list[int]
    held: Count  # leading tokens, in whole pages, that the decode node has
    scores: Annotated[int, msgspec.Meta(ge=0, le=MAX_LOGPROBS)] | None  # the request's prompt_logprobs


class Part(msgspec.Struct, tag=True):
    """The frame's payload is the rows of the next `tokens` tokens. Only the last Part may end within a page."""

    tokens: Count = 0
    scores: list[Logprobs | None] = msgspec.field(default_factory=list)
    cached: Count | None = None  # marks the last Part: the tokens that the prefill node's own cache gave


class Refusal(msgspec.Struct, tag=True):
    message: str
    status: Status


@dataclass
class Traffic:
    """What a node counts of all this, since it started."""

    transfers: int = 0  # that were completed
    failures: int = 0
    tokens: int = 0
    bytes: int = 0
    prompt_tokens: int = 0  # that a prefill node was asked for,
    cached_tokens: int = 0  # and those of them that its prefix cache gave

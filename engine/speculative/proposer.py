"""The interface of a speculative decoding method."""

from collections.abc import Mapping
from typing import Protocol

from engine.program.step import Chunk
from engine.scheduling.sequence import TokenSequence


class Proposer(Protocol):
    def propose(self, max_drafts: Mapping[TokenSequence, int]) -> dict[TokenSequence, list[int]]:
        """Returns draft tokens for these decoding sequences, before a step. Each has pages for `max_drafts` of them."""

    def update_from_step(self, chunks: Mapping[TokenSequence, Chunk], will_draft: bool) -> None:
        """Brings the proposer's own KV up to date after a step, before the step's pages enter the prefix cache.

        The chunks include rejected drafts. Each sequence already has its new tokens, and `num_computed_tokens`
        excludes the rejected drafts. `will_draft` says whether the next step will ask for drafts.
        """

    def close(self) -> None: ...

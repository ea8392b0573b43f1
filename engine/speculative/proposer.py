"""What a method of drafting must give."""

from collections.abc import Mapping
from typing import Protocol

from engine.program.step import Chunk
from engine.scheduling.sequence import TokenSequence


class Proposer(Protocol):
    def propose(self, rooms: Mapping[TokenSequence, int]) -> dict[TokenSequence, list[int]]:
        """Before a step: up to `room` drafts for each of these decoding sequences, which have pages for them."""

    def follow(self, chunks: Mapping[TokenSequence, Chunk], drafting: bool) -> None:
        """After a step, before its pages can be shared: the chunks as they were run, rejected drafts included.

        By now each sequence has its new tokens, and `computed` leaves out the drafts that it rejected.
        `drafting` says whether the next step will ask for drafts.
        """

    def close(self) -> None: ...

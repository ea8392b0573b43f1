"""Puts a proposer's drafts into each step, and keeps count of what became of them."""

import time
from array import array
from collections.abc import Hashable, Mapping
from dataclasses import dataclass

from engine.config import SpeculativeConfig
from engine.program.step import Chunk
from engine.scheduling.sequence import TokenSequence
from engine.speculative.draft_length import DraftLengthController
from engine.speculative.proposer import Proposer


@dataclass
class SpecDecodingStats:
    """Since the engine started."""

    rounds: int = 0  # times that a sequence went into a step with drafts
    drafted: int = 0
    accepted: int = 0


class Speculator:
    def __init__(self, proposer: Proposer, settings: SpeculativeConfig) -> None:
        self.proposer, self.stats = proposer, SpecDecodingStats()
        self._length_controller = DraftLengthController(settings.num_speculative_tokens) if settings.adaptive else None
        self.num_drafts = settings.num_speculative_tokens  # to draft for each sequence in the next step
        self._drafts: dict[TokenSequence, list[int]] = {}
        self._began = self._followed_in = 0.0

    def add_drafts(self, chunks: Mapping[TokenSequence, Chunk]) -> dict[TokenSequence, Chunk]:
        self._began = time.perf_counter() - self._followed_in  # MTP's first draft was made then
        rooms = {sequence: sequence.num_draft_slots for sequence in chunks if sequence.num_draft_slots}
        self._drafts = {sequence: drafts for sequence, drafts in self.proposer.propose(rooms).items() if drafts}
        longer = dict(chunks)
        for sequence, drafts in self._drafts.items():
            tokens = sequence.tokens + array("i", drafts)
            longer[sequence] = chunks[sequence]._replace(tokens=tokens, stop=len(tokens), logit_rows=len(drafts) + 1)
        return longer

    def update_from_step(self, chunks: Mapping[TokenSequence, Chunk]) -> None:
        """As Proposer.follow is called."""
        seconds, drafted = time.perf_counter() - self._began, sum(map(len, self._drafts.values()))
        outcomes: dict[Hashable, tuple[int, bool]] = dict.fromkeys(chunks, (0, False))
        for sequence in self._drafts:
            outcomes[sequence] = (
                sequence.num_computed_tokens - chunks[sequence].start - 1,
                sequence.num_computed_tokens < chunks[sequence].stop,
            )
        self.stats.rounds += len(self._drafts)
        self.stats.drafted += drafted
        self.stats.accepted += sum(right for right, _ in outcomes.values())
        if self._length_controller:
            self._length_controller.judge(outcomes)
            if self._decoded_only(chunks):
                self._length_controller.time(len(chunks), drafted, seconds)
            self.num_drafts = self._length_controller.choose()
        began = time.perf_counter()
        self.proposer.update_from_step(chunks, will_draft=self.num_drafts > 0)
        self._followed_in = time.perf_counter() - began if self._decoded_only(chunks) else 0.0

    def _decoded_only(self, chunks: Mapping[TokenSequence, Chunk]) -> bool:
        return all(sequence in self._drafts or chunk.stop - chunk.start == 1 for sequence, chunk in chunks.items())

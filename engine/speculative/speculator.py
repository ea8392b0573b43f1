"""Adds a proposer's draft tokens to each step, and records how many were accepted and how long the step took."""

import time
from array import array
from collections.abc import Hashable, Mapping
from dataclasses import dataclass

from engine.config import SpeculativeConfig
from engine.program.step import Chunk
from engine.scheduling.sequence import TokenSequence
from engine.speculative.draft_length import DraftLengthController, DraftOutcome
from engine.speculative.proposer import Proposer

_NO_DRAFTS = DraftOutcome(num_accepted=0, had_rejection=False)


@dataclass
class SpecDecodingStats:
    """Totals since the engine started. The field names are also keys in the JSON output of `engine bench`."""

    rounds: int = 0  # how often a sequence has had draft tokens in a step
    drafted: int = 0  # draft tokens that were proposed
    accepted: int = 0  # draft tokens that were accepted


class Speculator:
    """The engine core calls `add_drafts` before each step, and `update_from_step` after it."""

    def __init__(self, proposer: Proposer, config: SpeculativeConfig) -> None:
        self.proposer = proposer
        self.stats = SpecDecodingStats()
        self.num_drafts = config.num_speculative_tokens  # the most draft tokens for each sequence in the next step
        self._length_controller = DraftLengthController(config.num_speculative_tokens) if config.adaptive else None
        self._drafts: dict[TokenSequence, list[int]] = {}  # those of the current step
        self._step_start_time = 0.0
        self._proposer_update_seconds = 0.0

    def add_drafts(self, chunks: Mapping[TokenSequence, Chunk]) -> dict[TokenSequence, Chunk]:
        """Returns the step's chunks, with each decoding sequence's chunk extended by its draft tokens."""
        # MTP computes its first draft in the proposer's update after the previous step, so that time counts here.
        self._step_start_time = time.perf_counter() - self._proposer_update_seconds
        max_drafts = {sequence: sequence.num_draft_slots for sequence in chunks if sequence.num_draft_slots}
        proposals = self.proposer.propose(max_drafts)
        self._drafts = {sequence: drafts for sequence, drafts in proposals.items() if drafts}

        extended = dict(chunks)
        for sequence, drafts in self._drafts.items():
            tokens = sequence.tokens + array("i", drafts)
            extended[sequence] = chunks[sequence]._replace(tokens=tokens, stop=len(tokens), logit_rows=len(drafts) + 1)
        return extended

    def update_from_step(self, chunks: Mapping[TokenSequence, Chunk]) -> None:
        """Records a step's results and chooses the next draft length. `Proposer.update_from_step` says when to call."""
        step_seconds = time.perf_counter() - self._step_start_time
        num_draft_tokens = sum(map(len, self._drafts.values()))
        outcomes = self._draft_outcomes(chunks)
        self.stats.rounds += len(self._drafts)
        self.stats.drafted += num_draft_tokens
        self.stats.accepted += sum(outcome.num_accepted for outcome in outcomes.values())

        is_decode_only = self._is_decode_only(chunks)  # the time of a step with a prompt says nothing about drafts
        if self._length_controller:
            self._length_controller.record_outcomes(outcomes)
            if is_decode_only:
                self._length_controller.record_step_time(len(chunks), num_draft_tokens, step_seconds)
            self.num_drafts = self._length_controller.choose_draft_length()

        update_start_time = time.perf_counter()
        self.proposer.update_from_step(chunks, will_draft=self.num_drafts > 0)
        self._proposer_update_seconds = time.perf_counter() - update_start_time if is_decode_only else 0.0

    def _draft_outcomes(self, chunks: Mapping[TokenSequence, Chunk]) -> dict[Hashable, DraftOutcome]:
        outcomes: dict[Hashable, DraftOutcome] = dict.fromkeys(chunks, _NO_DRAFTS)
        for sequence in self._drafts:
            chunk = chunks[sequence]
            num_accepted = sequence.num_computed_tokens - chunk.start - 1  # the chunk's first token is not a draft
            outcomes[sequence] = DraftOutcome(num_accepted, sequence.num_computed_tokens < chunk.stop)
        return outcomes

    def _is_decode_only(self, chunks: Mapping[TokenSequence, Chunk]) -> bool:
        return all(sequence in self._drafts or chunk.stop - chunk.start == 1 for sequence, chunk in chunks.items())

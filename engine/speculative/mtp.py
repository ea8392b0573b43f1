"""Drafts with the checkpoint's own multi-token prediction (MTP) layer, which runs once for each draft token.

The layer computes its position i from the model's hidden state i and from token i + 1. So its chunks hold the sequence
shifted by one token. A page of its KV also depends on the token after the page, which the scheduler's
`extra_hash_tokens` makes a part of the page's hash.
"""

from array import array
from collections.abc import Mapping
from typing import NamedTuple

from engine.program.backend import Backend
from engine.program.ops import MTP_PROGRAM
from engine.program.step import Batch, Chunk, greedy_sample_requests
from engine.scheduling.sequence import TokenSequence


class _Draft(NamedTuple):
    token: int
    hidden_state_row: int  # where the layer saved the hidden state from which the next draft is computed


class MtpProposer:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._latest_drafts: dict[TokenSequence, _Draft] = {}  # the results of the layer's last run

    def propose(self, max_drafts: Mapping[TokenSequence, int]) -> dict[TokenSequence, list[int]]:
        """`update_from_step` has computed each sequence's first draft already. Each pass here adds one more."""
        drafts: dict[TokenSequence, list[int]] = {sequence: [] for sequence in max_drafts}
        while self._latest_drafts:
            chunks, hidden_state_rows = {}, []
            for sequence, draft in self._latest_drafts.items():
                if sequence not in max_drafts:
                    continue
                drafts[sequence].append(draft.token)
                if len(drafts[sequence]) < max_drafts[sequence]:
                    shifted = sequence.tokens[1:] + array("i", drafts[sequence])
                    chunks[sequence] = Chunk(shifted, sequence.pages, len(shifted) - 1, len(shifted), logit_rows=1)
                    hidden_state_rows.append(draft.hidden_state_row)
            self._run_layer(chunks, hidden_state_rows)
        return drafts

    def update_from_step(self, chunks: Mapping[TokenSequence, Chunk], will_draft: bool) -> None:
        shifted_chunks: dict[TokenSequence, Chunk] = {}
        hidden_state_rows: list[int] = []
        first_row = 0
        for sequence, chunk in chunks.items():
            logit_rows = 1 if will_draft and sequence.is_decoding else 0
            shifted = sequence.tokens[1:]
            shifted_chunks[sequence] = Chunk(
                shifted, sequence.pages, chunk.start, sequence.num_computed_tokens, logit_rows
            )
            hidden_state_rows += range(first_row, first_row + sequence.num_computed_tokens - chunk.start)
            first_row += chunk.stop - chunk.start
        self._run_layer(shifted_chunks, hidden_state_rows)

    def close(self) -> None:
        """The backend belongs to the engine core, which closes it."""

    def _run_layer(self, chunks: Mapping[TokenSequence, Chunk], hidden_state_rows: list[int]) -> None:
        self._latest_drafts = {}
        if not chunks:
            return
        drafting = [sequence for sequence, chunk in chunks.items() if chunk.logit_rows]
        batch = Batch(list(chunks.values()), greedy_sample_requests(len(drafting)), hidden_state_rows)
        tokens = self._backend.execute(MTP_PROGRAM, batch)
        self._latest_drafts = {sequence: _Draft(tokens[row], row) for row, sequence in enumerate(drafting)}

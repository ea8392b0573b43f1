"""Drafts by the checkpoint's own MTP layer, applied once for each draft.

Its slot i is made from the hidden state of position i and from token i + 1. So a page of its KV depends on the token
that follows the page, and the scheduler's `lookahead` makes that token a part of the page's key.
"""

from array import array
from collections.abc import Mapping

from engine.program.backend import Backend
from engine.program.step import Chunk, greedy_sample_requests
from engine.scheduling.sequence import TokenSequence


class MtpProposer:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        # What the layer last drafted for each sequence, and the row of the hidden state that it left.
        self._latest: dict[TokenSequence, tuple[int, int]] = {}

    def propose(self, rooms: Mapping[TokenSequence, int]) -> dict[TokenSequence, list[int]]:
        drafts: dict[TokenSequence, list[int]] = {sequence: [] for sequence in rooms}
        while self._latest:
            work, rows = {}, []
            for sequence, (token, row) in self._latest.items():
                if sequence in rooms:
                    drafts[sequence].append(token)
                    if len(drafts[sequence]) < rooms[sequence]:
                        shifted = sequence.tokens[1:] + array("i", drafts[sequence])
                        work[sequence] = Chunk(shifted, sequence.pages, len(shifted) - 1, len(shifted), 1)
                        rows.append(row)
            self._run(work, rows)
        return drafts

    def follow(self, chunks: Mapping[TokenSequence, Chunk], drafting: bool) -> None:
        work, rows, first = {}, list[int](), 0
        for sequence, chunk in chunks.items():
            decodes = drafting and sequence.decodes
            work[sequence] = Chunk(sequence.tokens[1:], sequence.pages, chunk.start, sequence.computed, int(decodes))
            rows += range(first, first + sequence.computed - chunk.start)
            first += chunk.stop - chunk.start
        self._run(work, rows)

    def close(self) -> None:
        """The backend is the engine's."""

    def _run(self, work: Mapping[TokenSequence, Chunk], rows: list[int]) -> None:
        self._latest, drawing = {}, [sequence for sequence, chunk in work.items() if chunk.logit_rows]
        if work:
            tokens = self._backend.draft(list(work.values()), rows, greedy_sample_requests(len(drawing)))
            self._latest = {sequence: (tokens[row], row) for row, sequence in enumerate(drawing)}

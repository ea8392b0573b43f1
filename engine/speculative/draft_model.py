"""Drafts by a smaller model, whose KV lies in a cache of its own under the same page numbers."""

from array import array
from collections.abc import Iterator, Mapping

from engine.program.backend import Backend
from engine.program.step import Chunk, greedy_sample_requests
from engine.scheduling.sequence import TokenSequence

Work = dict[TokenSequence, Chunk]


class DraftModelProposer:
    """While nobody wants drafts it falls behind, and catches up a page at a time, which costs far less."""

    def __init__(self, backend: Backend, max_step_tokens: int, block_size: int, vocab_size: int) -> None:
        self._backend, self._max_step_tokens = backend, max_step_tokens
        self._block_size, self._vocab_size = block_size, vocab_size

    def propose(self, rooms: Mapping[TokenSequence, int]) -> dict[TokenSequence, list[int]]:
        drafts: dict[TokenSequence, list[int]] = {sequence: [] for sequence in rooms}
        while work := {
            sequence: Chunk(sequence.tokens + array("i", own), sequence.pages, sequence.drafted, length + len(own), 1)
            for sequence, own in drafts.items()
            if (length := len(sequence.tokens)) + len(own) > sequence.drafted and len(own) < rooms[sequence]
        }:
            for sequence, token in zip(work, self._run(work), strict=True):
                if token < self._vocab_size:  # models that share a tokeniser may pad it differently
                    drafts[sequence].append(token)
        return drafts

    def follow(self, chunks: Mapping[TokenSequence, Chunk], drafting: bool) -> None:
        work = {}
        for sequence in chunks:
            sequence.drafted = min(sequence.drafted, sequence.computed)
            if sequence.drafted // self._block_size < sequence.computed // self._block_size:
                work[sequence] = Chunk(sequence.tokens, sequence.pages, sequence.drafted, sequence.computed, 0)
        self._run(work)

    def close(self) -> None:
        self._backend.close()

    def _run(self, work: Work) -> list[int]:
        tokens = []
        for step in self._steps(work):
            tokens += self._backend.step(step, greedy_sample_requests(sum(chunk.logit_rows for chunk in step)))
        for sequence, chunk in work.items():
            sequence.drafted = chunk.stop
        return tokens

    def _steps(self, work: Work) -> Iterator[list[Chunk]]:
        """Catching up may take more tokens than one step holds."""
        step: list[Chunk] = []
        room = self._max_step_tokens
        for chunk in work.values():
            while chunk.stop - chunk.start > room:
                cut = chunk.start + room
                yield [*step, chunk._replace(stop=cut, logit_rows=0)] if room else step
                step, room, chunk = [], self._max_step_tokens, chunk._replace(start=cut)
            step.append(chunk)
            room -= chunk.stop - chunk.start
        if step:
            yield step

"""Drafts with a smaller model. It has its own KV cache, but uses the sequences' page tables for it."""

from array import array
from collections.abc import Iterable, Iterator, Mapping

from engine.program.backend import Backend
from engine.program.ops import MAIN_PROGRAM
from engine.program.step import Batch, Chunk, greedy_sample_requests
from engine.scheduling.sequence import TokenSequence


class DraftModelProposer:
    """While no drafts are asked for, the model catches up once per page, which is far cheaper than once per token."""

    def __init__(self, backend: Backend, max_step_tokens: int, block_size: int, vocab_size: int) -> None:
        """`vocab_size` is the target model's."""
        self._backend = backend
        self._max_step_tokens = max_step_tokens
        self._block_size = block_size
        self._vocab_size = vocab_size

    def propose(self, max_drafts: Mapping[TokenSequence, int]) -> dict[TokenSequence, list[int]]:
        drafts: dict[TokenSequence, list[int]] = {sequence: [] for sequence in max_drafts}
        while True:
            chunks = {}
            for sequence, draft_tokens in drafts.items():
                length = len(sequence.tokens) + len(draft_tokens)
                if length > sequence.num_draft_model_tokens and len(draft_tokens) < max_drafts[sequence]:
                    tokens = sequence.tokens + array("i", draft_tokens)
                    chunks[sequence] = Chunk(
                        tokens, sequence.pages, sequence.num_draft_model_tokens, length, logit_rows=1
                    )
            if not chunks:
                return drafts
            for sequence, token in zip(chunks, self._run_model(chunks), strict=True):
                # Models that share a tokenizer may pad it differently. A padding token ends the sequence's drafts.
                if token < self._vocab_size:
                    drafts[sequence].append(token)

    def update_from_step(self, chunks: Mapping[TokenSequence, Chunk], will_draft: bool) -> None:
        catch_up = {}
        for sequence in chunks:
            sequence.num_draft_model_tokens = min(
                sequence.num_draft_model_tokens, sequence.num_computed_tokens
            )  # forgets the rejected drafts
            if sequence.num_draft_model_tokens // self._block_size < sequence.num_computed_tokens // self._block_size:
                catch_up[sequence] = Chunk(
                    sequence.tokens, sequence.pages, sequence.num_draft_model_tokens, sequence.num_computed_tokens, 0
                )
        self._run_model(catch_up)

    def close(self) -> None:
        self._backend.close()

    def _run_model(self, chunks: Mapping[TokenSequence, Chunk]) -> list[int]:
        tokens = []
        for step_chunks in self._split_into_steps(chunks.values()):
            sample_requests = greedy_sample_requests(sum(chunk.logit_rows for chunk in step_chunks))
            tokens += self._backend.execute(MAIN_PROGRAM, Batch(step_chunks, sample_requests))
        for sequence, chunk in chunks.items():
            sequence.num_draft_model_tokens = chunk.stop
        return tokens

    def _split_into_steps(self, chunks: Iterable[Chunk]) -> Iterator[list[Chunk]]:
        """Catching up may take more tokens than one step holds."""
        step: list[Chunk] = []
        room = self._max_step_tokens
        for chunk in chunks:
            while chunk.stop - chunk.start > room:
                if room:
                    step.append(chunk._replace(stop=chunk.start + room, logit_rows=0))
                    chunk = chunk._replace(start=chunk.start + room)
                yield step
                step, room = [], self._max_step_tokens
            step.append(chunk)
            room -= chunk.stop - chunk.start
        if step:
            yield step

"""The step loop for a backend that queues its work: the next step is scheduled and begun while this one runs."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from engine.frontend.output_processor import CompletionState
from engine.program.backend import AsyncBackend
from engine.program.step import Chunk, SampleRequest
from engine.runtime.core import EngineCore
from engine.scheduling.sequence import TokenSequence


@dataclass(frozen=True)
class _Step:
    chunks: dict[TokenSequence, Chunk]
    scored: list[tuple[CompletionState, int]]
    sample_requests: list[tuple[CompletionState, SampleRequest]]  # with drafts, several for a completion
    tokens: Callable[[], list[int]]  # waits for them


class AsyncSchedulingEngineCore(EngineCore):
    """A step that is ahead has changed nothing that the scheduler relies on. So it can be dropped at any moment.

    It may hold a sequence that has ended since. That one's slot is written after its pages were freed, which is
    harmless: the slot is in no cached page, and whatever reuses the page comes later in the queue.
    """

    backend: AsyncBackend
    _ahead: _Step | None = None

    def step(self) -> list[CompletionState]:
        self._grammar_throttle.choose_paused(self.scheduler.running, self.active_completions)
        step, self._ahead = self._ahead, None
        if not step or self.active_completions.keys().isdisjoint(step.chunks):
            chunks = self.scheduler.schedule(self.speculator.num_drafts if self.speculator else 0)
            if not chunks:
                return []
            step = self._begin(self.speculator.add_drafts(chunks) if self.speculator else chunks)
        self.steps += 1
        chunks = {sequence: chunk for sequence, chunk in step.chunks.items() if sequence in self.active_completions}
        ahead = self._begin_after(step, chunks) if self._can_look_past(step) else None

        tokens = step.tokens()

        for completion, row in step.scored:
            if completion.sequence in chunks:
                completion.score_prompt(self.backend.logits(row))
        grown: dict[CompletionState, None] = {}
        try:
            for (completion, request), token in zip(step.sample_requests, tokens, strict=True):
                if token >= 0 and completion.sequence in chunks and not completion.finish_reason:
                    completion.append(
                        token, None if request.params.logprobs is None else self.backend.logits(request.row)
                    )
                    grown[completion] = None
        finally:  # after Ctrl-C, other callers' requests go on
            self._settle(chunks)
        self._ahead = ahead
        return list(grown)

    def _begin(self, chunks: dict[TokenSequence, Chunk]) -> _Step:
        """All drafts are verified within the step."""
        scored, firsts = self._uses_of_logits(chunks)
        sample_requests = [
            (completion, request)
            for completion, first in firsts.items()
            for request in completion.sample_requests_for_drafts(
                first, chunks[completion.sequence].tokens[len(first.tokens) :]
            )
        ]
        work = list(chunks.values()), [request for _, request in sample_requests]
        if self.speculator:
            return _Step(chunks, scored, sample_requests, partial(self.backend.step, *work))
        return _Step(chunks, scored, sample_requests, partial(self.backend.finish, self.backend.begin(*work)))

    def _can_look_past(self, step: _Step) -> bool:
        """Drafts and grammars need this step's tokens on the host, and the next step would overwrite its logits."""
        if self.speculator or step.scored or self.scheduler.budget.role == "prefill":
            return False
        return all(request.allowed is None and request.params.logprobs is None for _, request in step.sample_requests)

    def _begin_after(self, step: _Step, chunks: dict[TokenSequence, Chunk]) -> _Step | None:
        """Schedules as if `step` had ended, with a stand-in for each token that it draws."""
        scheduler = self.scheduler
        before = {sequence: (len(sequence.tokens), sequence.computed, sequence.logits_from) for sequence in chunks}
        try:
            for index, (completion, _) in enumerate(step.sample_requests):
                if completion.sequence in chunks:
                    completion.sequence.tokens.append(~index)
            if scheduler.must_preempt():
                return None
            for sequence, chunk in chunks.items():
                scheduler.advance(sequence, chunk)
                scheduler.cache_full_pages(sequence, chunk)
            following = {own: chunk for own, chunk in scheduler.schedule().items() if chunk.stop < own.final_length}
            return self._begin(following) if following else None
        finally:
            for sequence, (length, computed, logits_from) in before.items():
                sequence.computed, sequence.logits_from = computed, logits_from
                del sequence.tokens[length:]

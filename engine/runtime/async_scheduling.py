"""Async scheduling, for a backend that queues its work: the next step is scheduled and begun while this one runs."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from engine.frontend.output_processor import CompletionState
from engine.program.backend import AsyncBackend
from engine.program.ops import MAIN_PROGRAM
from engine.program.step import SampleRequest
from engine.runtime.core import Chunks, EngineCore, LogitsRows, SampleRows


@dataclass(frozen=True)
class _PendingStep:
    """A step that has been scheduled, and whose tokens have not been read yet."""

    chunks: Chunks
    rows: LogitsRows
    sample_requests: list[SampleRequest]  # a completion has one, and one more for each of its draft tokens
    wait_for_tokens: Callable[[], list[int]]  # returns one token for each sample request


class AsyncSchedulingEngineCore(EngineCore):
    """An engine core that keeps the backend one step ahead of the host.

    Beginning the next step early changes nothing that the scheduler relies on, so that step can be dropped at any time.

    The early step may include a sequence that has ended since. The sequence's KV slot is then written after its pages
    were freed. That is harmless: the slot is in no cached page, and whatever reuses the page is later in the queue.
    """

    backend: AsyncBackend
    _next_step: _PendingStep | None = None

    def step(self) -> list[CompletionState]:
        self._grammar_throttle.choose_paused(self.scheduler.running, self.active_completions)
        step = self._next_step
        self._next_step = None
        if step is None or self.active_completions.keys().isdisjoint(step.chunks):
            scheduled = self._schedule()
            if not scheduled:
                return []
            step = self._begin(scheduled)
        self.steps += 1

        chunks, rows = self._without_ended_sequences(step)
        next_step = None
        if self._can_schedule_ahead(step):
            next_step = self._begin_next_step(step, chunks)

        tokens = step.wait_for_tokens()

        token_of_row = {request.row: token for request, token in zip(step.sample_requests, tokens, strict=True)}

        def look_up_tokens(wanted: SampleRows) -> list[int]:
            return [token_of_row[row] for row in wanted.values()]

        self._update_from_output(chunks, rows, look_up_tokens(rows.next_tokens), look_up_tokens)
        self._next_step = next_step
        return list(rows.next_tokens)

    def _begin(self, chunks: Chunks) -> _PendingStep:
        """Hands a batch to the backend.

        Each wait for an accelerator is costly, so the rows after the draft tokens are sampled within the same step, as
        if every draft were right. The tokens that follow a rejected draft are never read.
        """
        rows = self._assign_logits_rows(chunks)
        sample_requests: list[SampleRequest] = []
        for completion, row in rows.next_tokens.items():
            first_request = completion.sample_request(row)
            drafts = chunks[completion.sequence].tokens[len(first_request.tokens) :]
            sample_requests += completion.sample_requests_for_drafts(first_request, drafts)

        batch = self._batch(chunks, sample_requests)
        if self.speculator:  # no step is begun ahead of this one, so it need not be queued
            wait_for_tokens = partial(self.backend.execute, MAIN_PROGRAM, batch)
        else:
            handle = self.backend.begin(MAIN_PROGRAM, batch)
            wait_for_tokens = partial(self.backend.finish, handle)
        return _PendingStep(chunks, rows, sample_requests, wait_for_tokens)

    def _without_ended_sequences(self, step: _PendingStep) -> tuple[Chunks, LogitsRows]:
        """Leaves out the sequences that have finished or been aborted since the step was begun."""
        active = self.active_completions
        if active.keys() >= step.chunks.keys():
            return step.chunks, step.rows
        chunks = {sequence: chunk for sequence, chunk in step.chunks.items() if sequence in active}
        rows = LogitsRows([], {})
        for completion, row in step.rows.prompt_logprobs:
            if completion.sequence in active:
                rows.prompt_logprobs.append((completion, row))
        for completion, row in step.rows.next_tokens.items():
            if completion.sequence in active:
                rows.next_tokens[completion] = row
        return chunks, rows

    def _can_schedule_ahead(self, step: _PendingStep) -> bool:
        """Returns whether the next step may begin before the host has the results of `step`.

        Speculative decoding, grammars, bad words and thinking budgets need this step's tokens on the host first.
        Logprobs need this step's logits, which the next step would overwrite.
        """
        if self.speculator or step.rows.prompt_logprobs or self.scheduler.budget.role == "prefill":
            return False
        if any(completion.needs_last_token_to_sample for completion in step.rows.next_tokens):
            return False
        return all(request.allowed is None and request.params.logprobs is None for request in step.sample_requests)

    def _begin_next_step(self, step: _PendingStep, chunks: Chunks) -> _PendingStep | None:
        """Schedules and begins a step as if `step` had ended, and then puts the sequences back as they were.

        The token that sample request `i` of `step` will give is not known yet. The placeholder `~i` stands for it, and
        the backend fills it in.
        """
        scheduler = self.scheduler
        saved = {
            sequence: (len(sequence.tokens), sequence.num_computed_tokens, sequence.first_logits_position)
            for sequence in chunks
        }
        try:
            for index, completion in enumerate(step.rows.next_tokens):  # without drafts, each has one sample request
                if completion.sequence in chunks:
                    completion.sequence.tokens.append(~index)
            if scheduler.must_preempt():
                return None
            for sequence, chunk in chunks.items():
                scheduler.advance(sequence, chunk)
                scheduler.cache_full_pages(sequence, chunk)

            next_chunks: Chunks = {}
            for sequence, chunk in scheduler.schedule().items():
                if chunk.stop < sequence.final_length:  # otherwise the pending token is the sequence's last
                    next_chunks[sequence] = chunk
            if not next_chunks:
                return None
            return self._begin(next_chunks)
        finally:
            for sequence, (num_tokens, computed, first_logits_position) in saved.items():
                sequence.num_computed_tokens = computed
                sequence.first_logits_position = first_logits_position
                del sequence.tokens[num_tokens:]

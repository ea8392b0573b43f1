"""The step loop: schedule, run the backend, hand out the tokens."""

import secrets

from engine.frontend.input_processor import InputProcessor
from engine.frontend.output_processor import CompletionState, EngineRequest
from engine.kv_transfer.kv_codec import KVCodec
from engine.program.backend import Backend
from engine.program.ops import Program
from engine.program.step import Chunk, SampleRequest
from engine.runtime.grammar_throttle import GrammarThrottle
from engine.scheduling.scheduler import Scheduler
from engine.scheduling.sequence import TokenSequence
from engine.speculative.speculator import Speculator


class EngineCore:
    """Not thread-safe: one caller at a time."""

    def __init__(
        self,
        program: Program,
        backend: Backend,
        weight_bytes: int,
        scheduler: Scheduler,
        input_processor: InputProcessor,
        speculator: Speculator | None = None,
        kv_codec: KVCodec | None = None,
    ) -> None:
        self.program, self.backend, self.weight_bytes = program, backend, weight_bytes
        self.scheduler, self.input_processor, self.speculator = scheduler, input_processor, speculator
        self.kv_codec = kv_codec  # on a prefill or a decode node
        self.active_completions: dict[TokenSequence, CompletionState] = {}
        self.steps = 0
        self._grammar_throttle = GrammarThrottle()

    def add(self, request: EngineRequest) -> list[CompletionState]:
        # Without prefix caching, a request's completions still share their prompt's pages, but with no other request.
        count = request.params.n
        salt = secrets.token_bytes() if count > 1 and not self.scheduler.prefix_caching else b""
        completions = [CompletionState(request, index, self.input_processor.tokenizer, salt) for index in range(count)]
        for completion in completions:
            completion.sequence.final_length = len(request.prompt) + request.max_tokens
            self.active_completions[completion.sequence] = completion
            self.scheduler.add(completion.sequence)
        return completions

    def remove(self, completion: CompletionState) -> None:
        """Frees a completion's slot and pages, whether it has finished or not."""
        if self.active_completions.pop(completion.sequence, None):
            self.scheduler.remove(completion.sequence)

    def step(self) -> list[CompletionState]:
        """Gives the completions that have grown."""
        speculator = self.speculator
        self._grammar_throttle.choose_paused(self.scheduler.running, self.active_completions)
        chunks = self.scheduler.schedule(speculator.num_drafts if speculator else 0)
        if not chunks:
            return []
        self.steps += 1
        if speculator:
            chunks = speculator.add_drafts(chunks)
        scored, sample_requests = self._uses_of_logits(chunks)

        tokens = self.backend.step(list(chunks.values()), list(sample_requests.values()))

        for completion, row in scored:
            completion.score_prompt(self.backend.logits(row))
        try:
            self._verify(chunks, sample_requests, tokens)
        finally:  # after Ctrl-C, other callers' requests go on
            self._settle(chunks)
        return list(sample_requests)

    def close(self) -> None:
        self.backend.close()
        if self.speculator:
            self.speculator.proposer.close()

    def _uses_of_logits(
        self, chunks: dict[TokenSequence, Chunk]
    ) -> tuple[list[tuple[CompletionState, int]], dict[CompletionState, SampleRequest]]:
        """The rows that score a prompt's tokens, and each completion's first draw."""
        scored: list[tuple[CompletionState, int]] = []
        sample_requests: dict[CompletionState, SampleRequest] = {}
        end = 0
        for sequence, chunk in chunks.items():
            completion, end = self.active_completions[sequence], end + chunk.logit_rows
            for position in range(chunk.stop - chunk.logit_rows, min(chunk.stop, len(sequence.tokens))):
                row = end - chunk.stop + position
                if position + 1 < len(sequence.tokens):
                    scored.append((completion, row))
                else:
                    sample_requests[completion] = completion.sample_request(row)
        return scored, sample_requests

    def _verify(
        self,
        chunks: dict[TokenSequence, Chunk],
        sample_requests: dict[CompletionState, SampleRequest],
        tokens: list[int],
    ) -> None:
        """Every token is drawn from the model's own logits, just as it is without drafts.

        Where it turns out to be the draft, the next row of logits is valid too, and gives one more.
        """
        while sample_requests:
            further = {}
            for (completion, request), token in zip(sample_requests.items(), tokens, strict=True):
                chunk, position = chunks[completion.sequence], len(completion.sequence.tokens)
                completion.append(token, None if request.params.logprobs is None else self.backend.logits(request.row))
                if position < chunk.stop and chunk.tokens[position] == token and not completion.finish_reason:
                    further[completion] = completion.sample_request(request.row + 1)
            sample_requests, tokens = further, self.backend.sample(list(further.values())) if further else []

    def _settle(self, chunks: dict[TokenSequence, Chunk]) -> None:
        for sequence, chunk in chunks.items():
            self.scheduler.advance(sequence, chunk)
        try:
            if self.speculator:
                self.speculator.update_from_step(chunks)
            for sequence, chunk in chunks.items():
                self.scheduler.cache_full_pages(sequence, chunk)
        finally:
            for completion in map(self.active_completions.__getitem__, chunks):
                if completion.finish_reason:
                    self.remove(completion)

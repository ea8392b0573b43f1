"""The engine core. Each step schedules a batch, runs it on the backend, and appends the sampled tokens."""

import secrets
from collections.abc import Callable
from typing import NamedTuple

from engine.frontend.grammar_matcher import GrammarMatcher
from engine.frontend.input_processor import InputProcessor
from engine.frontend.output_processor import CompletionState, EngineRequest
from engine.kv_transfer.kv_codec import KVCodec
from engine.program.backend import Backend
from engine.program.ops import MAIN_PROGRAM, Program
from engine.program.step import Batch, Chunk, SampleRequest
from engine.runtime.adapters import AdapterRegistry
from engine.runtime.grammar_throttle import GrammarThrottle
from engine.runtime.image_encoder import ImageEncoder
from engine.scheduling.scheduler import Scheduler
from engine.scheduling.sequence import TokenSequence
from engine.speculative.speculator import Speculator
from engine.worker.model_runner import EngineConfig

# The scheduler's output: the positions that a step computes for each sequence, in the order of the batch.
Chunks = dict[TokenSequence, Chunk]
# For each completion, the row of the step's logits from which its next token is sampled.
SampleRows = dict[CompletionState, int]


class LogitsRows(NamedTuple):
    """What each row of a step's logits is used for. Rows that follow a draft token are not listed."""

    prompt_logprobs: list[tuple[CompletionState, int]]  # these rows predict a prompt token that is already known
    next_tokens: SampleRows


class EngineCore:
    """Holds the scheduler, the backend and the unfinished completions. Only one thread may use it at a time."""

    def __init__(
        self,
        engine_config: EngineConfig,
        program: Program,
        backend: Backend,
        weight_bytes: int,
        scheduler: Scheduler,
        input_processor: InputProcessor,
        speculator: Speculator | None = None,
        kv_codec: KVCodec | None = None,
        image_encoder: ImageEncoder | None = None,
    ) -> None:
        self.engine_config = engine_config
        self.program = program
        self.backend = backend
        self.weight_bytes = weight_bytes
        self.scheduler = scheduler
        self.input_processor = input_processor
        self.speculator = speculator
        self.kv_codec = kv_codec  # only a prefill node or a decode node has one
        self.image_encoder = image_encoder
        self.adapters = AdapterRegistry(engine_config, backend)
        self.active_completions: dict[TokenSequence, CompletionState] = {}
        self.steps = 0
        self._grammar_throttle = GrammarThrottle()

    def add(self, request: EngineRequest, matcher: GrammarMatcher | None = None) -> list[CompletionState]:
        """Queues the request's `n` completions, and returns them in order.

        Compiling a grammar can take as long as many steps. A caller can do that beforehand, on any thread, with
        `InputProcessor.compile_grammar`, and pass the result as `matcher`.
        """
        if matcher is None:
            matcher = self.input_processor.compile_grammar(request)

        # Without prefix caching, the completions of one request still share their prompt's pages. A random salt in the
        # pages' keys keeps every other request from matching them.
        salt = b""
        if request.params.n > 1 and not self.scheduler.prefix_caching:
            salt = secrets.token_bytes()

        adapter = self.adapters.id_of(request.lora, self.active_completions)
        completions = []
        for index in range(request.params.n):
            completions.append(CompletionState(request, index, self.input_processor.tokenizer, matcher, salt, adapter))
        for completion in completions:
            completion.sequence.final_length = len(request.prompt) + request.max_tokens
            self.active_completions[completion.sequence] = completion
            self.scheduler.add(completion.sequence)
        return completions

    def remove(self, completion: CompletionState) -> None:
        """Frees a completion's place in the batch and its KV pages, whether it has finished or not."""
        if self.active_completions.pop(completion.sequence, None):
            self.scheduler.remove(completion.sequence)

    def step(self) -> list[CompletionState]:
        """Runs the model on one batch, and returns the completions that have gained tokens."""
        self._grammar_throttle.choose_paused(self.scheduler.running, self.active_completions)
        chunks = self._schedule()
        if not chunks:
            return []
        self.steps += 1
        rows = self._assign_logits_rows(chunks)
        sample_requests = [completion.sample_request(row) for completion, row in rows.next_tokens.items()]

        tokens = self.backend.execute(MAIN_PROGRAM, self._batch(chunks, sample_requests))

        self._update_from_output(chunks, rows, tokens, self._sample_rows)
        return list(rows.next_tokens)

    def close(self) -> None:
        self.backend.close()
        if self.speculator:
            self.speculator.proposer.close()
        if self.image_encoder:
            self.image_encoder.close()

    def _batch(self, chunks: Chunks, sample_requests: list[SampleRequest]) -> Batch:
        image_features = None
        if self.image_encoder:
            images = (self.active_completions[sequence].request.images for sequence in chunks)
            namespaces = (sequence.cache_namespace for sequence in chunks)
            image_features = self.image_encoder.input_rows(zip(chunks.values(), images, namespaces, strict=True))
        return Batch(list(chunks.values()), sample_requests, input_embeddings=image_features)

    def _schedule(self) -> Chunks:
        """Returns the next batch. With speculative decoding, a decoding sequence's chunk ends in its draft tokens."""
        if not self.speculator:
            return self.scheduler.schedule()
        chunks = self.scheduler.schedule(self.speculator.num_drafts)
        if not chunks:
            return chunks
        chunks = self.speculator.add_drafts(chunks)

        # The kernels do not check their buffers' bounds, so a step that is too large would corrupt memory silently.
        num_tokens = sum(chunk.stop - chunk.start for chunk in chunks.values())
        max_tokens = self.scheduler.budget.max_step_tokens
        if num_tokens > max_tokens:
            raise RuntimeError(
                f"a step has {num_tokens} tokens with its draft tokens, but the buffers hold {max_tokens}; "
                "this is a bug in the engine, which you can avoid by leaving out speculative_config"
            )
        return chunks

    def _assign_logits_rows(self, chunks: Chunks) -> LogitsRows:
        """The step's logits have one row for each of the last `logit_rows` positions of each chunk, in batch order."""
        prompt_logprobs: list[tuple[CompletionState, int]] = []
        next_tokens: SampleRows = {}
        first_row = 0
        for sequence, chunk in chunks.items():
            completion = self.active_completions[sequence]
            num_known_tokens = len(sequence.tokens)
            first_position = chunk.stop - chunk.logit_rows
            for position in range(first_position, min(chunk.stop, num_known_tokens)):
                row = first_row + position - first_position
                if position + 1 < num_known_tokens:
                    prompt_logprobs.append((completion, row))
                else:
                    next_tokens[completion] = row
            first_row += chunk.logit_rows
        return LogitsRows(prompt_logprobs, next_tokens)

    def _sample_rows(self, rows: SampleRows) -> list[int]:
        """Samples one more token for each completion from the logits of the step that has just run."""
        return self.backend.sample([completion.sample_request(row) for completion, row in rows.items()])

    def _update_from_output(
        self, chunks: Chunks, rows: LogitsRows, tokens: list[int], sample_rows: Callable[[SampleRows], list[int]]
    ) -> None:
        """Applies the results of a step. `tokens` holds one token for each entry of `rows.next_tokens`."""
        for completion, row in rows.prompt_logprobs:
            completion.score_prompt(self.backend.logits(row))
        try:
            self._append_tokens_and_verify_drafts(chunks, rows.next_tokens, tokens, sample_rows)
        finally:  # Ctrl-C ends one caller's requests. Those of other callers go on, so the scheduler must be told.
            self._finish_step(chunks)

    def _append_tokens_and_verify_drafts(
        self, chunks: Chunks, rows: SampleRows, tokens: list[int], sample_rows: Callable[[SampleRows], list[int]]
    ) -> None:
        """Appends each completion's sampled token, and one more for each of its draft tokens that is accepted.

        Every token is sampled from the model's own logits, exactly as it is without speculative decoding. A draft token
        is accepted if it equals the sampled token. The next row of logits was then computed from the right context, so
        `sample_rows` is asked for a token from that row too.
        """
        while rows:
            rows_after_accepted_drafts: SampleRows = {}
            for (completion, row), token in zip(rows.items(), tokens, strict=True):
                chunk = chunks[completion.sequence]
                position = len(completion.sequence.tokens)
                second_request = completion.fall_back_if_forbidden(token, row) if completion.samples_freely else None
                if second_request:
                    (token,) = self.backend.sample([second_request])
                logits = None
                if completion.request.params.logprobs is not None:
                    logits = self.backend.logits(row)
                completion.append(token, logits)

                draft_is_accepted = position < chunk.stop and chunk.tokens[position] == token
                # An async backend has sampled the later rows already, on the assumption that neither of these holds.
                grammar_may_change = second_request is not None or completion.samples_freely
                if draft_is_accepted and not completion.finish_reason and not grammar_may_change:
                    rows_after_accepted_drafts[completion] = row + 1

            rows = rows_after_accepted_drafts
            if rows:
                tokens = sample_rows(rows)

    def _finish_step(self, chunks: Chunks) -> None:
        """Records what was computed, offers full pages to the prefix cache, and removes finished completions."""
        for sequence, chunk in chunks.items():
            self.scheduler.advance(sequence, chunk)
        try:
            if self.speculator:
                self.speculator.update_from_step(chunks)
            for sequence, chunk in chunks.items():
                self.scheduler.cache_full_pages(sequence, chunk)
        finally:
            for sequence in chunks:
                completion = self.active_completions[sequence]
                if completion.finish_reason:
                    self.remove(completion)

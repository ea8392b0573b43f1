"""Collects one HTTP request's output from the engine core, and counts its tokens."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from msgspec import structs

from engine.frontend.events import Usage
from engine.frontend.output_processor import EngineRequest
from engine.frontend.outputs import CompletionOutput, PromptInfo
from engine.server.core.messages import OutputDelta
from engine.server.core.metrics import Metrics
from engine.server.http.errors import ApiError
from engine.server.settings import MAX_BUFFERED_ENTRIES


class CollectedDelta(NamedTuple):
    delta: OutputDelta
    usage: Usage  # up to and including this delta


class RequestOutputCollector:
    """Output waits here until the route takes it, so a client that reads slowly delays nothing else.

    This is the one place in which a request's tokens are counted: for its response, its log line and /metrics.
    """

    def __init__(
        self,
        request_id: int,
        engine_requests: Sequence[EngineRequest],
        metrics: Metrics,
        *,
        arrival_time: float,
        prompt_only: bool = False,
    ) -> None:
        """With `prompt_only`, the client wants no output tokens. The core always samples one, which is dropped."""
        self.request_id = request_id
        self.num_unfinished = sum(request.params.n for request in engine_requests)  # in completions
        self.num_buffered_entries = 0  # the tokens and logprobs in the deltas that have not been taken
        self.error: ApiError | None = None
        self._engine_requests = engine_requests
        self._metrics = metrics
        self._arrival_time = arrival_time
        self._prompt_only = prompt_only
        self._prompt_tokens = sum(len(request.prompt) for request in engine_requests)
        self._cached_tokens = 0
        self._completion_tokens = 0
        self._reasoning_tokens = 0
        self._most_tokens_of_a_completion = 0
        self._buffer: list[CollectedDelta] = []
        self._last_token_times: dict[tuple[int, int], float] = {}  # by the index of the prompt and of the completion
        self._changed = asyncio.Event()

    @property
    def usage(self) -> Usage:
        return Usage(self._prompt_tokens, self._cached_tokens, self._completion_tokens, self._reasoning_tokens)

    @property
    def has_succeeded(self) -> bool:
        return not self.num_unfinished and self.error is None

    async def wait_for_output(self) -> None:
        """Waits until there is output to take. An error is raised only once all output from before it is taken."""
        while not self._buffer:
            await self._wait_for_change()

    async def wait_until_finished(self) -> None:
        """Waits until every completion has finished, or raises the request's error."""
        while not self.has_succeeded:
            await self._wait_for_change()

    def take_deltas(self) -> list[CollectedDelta]:
        deltas = self._buffer
        self._buffer = []
        self.num_buffered_entries = 0
        return deltas

    def fail(self, error: ApiError) -> None:
        self.error = error
        self._changed.set()

    def add_delta(self, delta: OutputDelta) -> None:
        engine_request = self._engine_requests[delta.prompt_index]
        for output in delta.outputs:
            if output.finish_reason == "error":
                assert engine_request.grammar, "only a grammar ends a completion with an error"
                message = f"the grammar failed: {output.stop_reason}"
                self.fail(ApiError(400, message, param=engine_request.grammar.field))
                return
        if self._prompt_only:
            delta = structs.replace(delta, outputs=[_without_tokens(output) for output in delta.outputs])

        if delta.prompt_info:
            self._count_prompt(engine_request, delta.prompt_info)
        for stats in delta.finished:
            self._reasoning_tokens += stats.num_reasoning_tokens
            self._most_tokens_of_a_completion = max(self._most_tokens_of_a_completion, stats.num_output_tokens)
            self._metrics.record_completion(stats, len(engine_request.prompt))
        for output in delta.outputs:
            self._count_output(delta.prompt_index, output)

        if self.num_buffered_entries > MAX_BUFFERED_ENTRIES:
            message = (
                f"over {MAX_BUFFERED_ENTRIES} tokens and logprobs are waiting to be sent; "
                "ask for fewer, or stream the response and read it as it arrives"
            )
            self.fail(ApiError(400, message, param="max_tokens", code="response_too_large"))
            return
        self._buffer.append(CollectedDelta(delta, self.usage))
        self._changed.set()

    async def _wait_for_change(self) -> None:
        if self.error:
            raise self.error
        self._changed.clear()
        await self._changed.wait()

    def _count_prompt(self, engine_request: EngineRequest, prompt_info: PromptInfo) -> None:
        self._cached_tokens += prompt_info.cached_tokens
        for logprobs in prompt_info.logprobs or ():
            if logprobs:
                self.num_buffered_entries += len(logprobs)
        self._metrics.prompt_tokens.inc(len(engine_request.prompt))
        self._metrics.cached_tokens.inc(prompt_info.cached_tokens)

    def _count_output(self, prompt_index: int, output: CompletionOutput) -> None:
        metrics = self._metrics
        num_tokens = len(output.token_ids)
        self._completion_tokens += num_tokens
        self.num_buffered_entries += num_tokens + sum(map(len, output.logprobs or ()))
        metrics.generation_tokens.inc(num_tokens)

        now = time.perf_counter()
        last_token_time = self._last_token_times.get((prompt_index, output.index))
        self._last_token_times[prompt_index, output.index] = now
        if last_token_time is None:
            metrics.time_to_first_token.observe(now - self._arrival_time)
        else:
            for _ in range(num_tokens):  # with speculative decoding, one step can yield several tokens
                metrics.time_per_token.observe((now - last_token_time) / num_tokens)

        if output.finish_reason:
            self.num_unfinished -= 1
            metrics.finished.labels(output.finish_reason).inc()
            if not self.num_unfinished:
                metrics.request_time.observe(now - self._arrival_time)
                metrics.most_output_tokens.observe(self._most_tokens_of_a_completion)


def _without_tokens(output: CompletionOutput) -> CompletionOutput:
    return replace(output, text="", token_ids=[], logprobs=None, finish_reason="length", stop_reason=None)

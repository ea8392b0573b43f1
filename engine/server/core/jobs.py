"""A request while the step loop works on it, as the HTTP process sees it."""

import asyncio
import time

from engine.frontend.outputs import CompletionOutput
from engine.server.core.messages import AddRequest, OutputDelta
from engine.server.core.metrics import Metrics
from engine.server.http.errors import ApiError
from engine.server.settings import MAX_HELD_ENTRIES


class Job:
    """Output deltas gather here until the handler takes them, so a client that reads slowly delays nothing."""

    def __init__(self, core_request: AddRequest, arrival: float, metrics: Metrics) -> None:
        self.number = core_request.job
        self.unfinished = len(core_request.prompts) * core_request.params.n
        self.prompt_tokens = sum(map(len, core_request.prompts))
        self.cached_tokens = self.completion_tokens = 0
        self.error: ApiError | None = None
        self.entries = 0  # tokens and logprobs in the news that has not been taken
        self._core_request, self._arrival, self._metrics = core_request, arrival, metrics
        self._deltas: list[OutputDelta] = []
        self._last_token: dict[tuple[int, int], float] = {}
        self._changed = asyncio.Event()

    async def wait(self, *, to_the_end: bool) -> None:
        """What came before a failure is still given out, unless all or nothing is asked for."""
        while not self._deltas or (to_the_end and (self.unfinished or self.error)):
            if self.error:
                raise self.error
            self._changed.clear()
            await self._changed.wait()

    def take_deltas(self) -> list[OutputDelta]:
        deltas, self._deltas, self.entries = self._deltas, [], 0
        return deltas

    def fail(self, error: ApiError) -> None:
        self.error = error
        self._changed.set()

    def add_delta(self, delta: OutputDelta) -> None:
        if failed := [output for output in delta.outputs if output.finish_reason == "error"]:
            return self.fail(ApiError(400, f"the grammar failed: {failed[0].stop_reason}", param="structured_outputs"))
        if delta.prompt_info:
            self.cached_tokens += delta.prompt_info.cached_tokens
            self.entries += sum(len(row) for row in delta.prompt_info.logprobs or () if row)
            self._metrics.prompt_tokens.inc(len(self._core_request.prompts[delta.prompt]))
            self._metrics.cached_tokens.inc(delta.prompt_info.cached_tokens)
        for output in delta.outputs:
            self._count(delta.prompt, output)
        if self.entries > MAX_HELD_ENTRIES:
            message = f"the response holds over {MAX_HELD_ENTRIES} tokens and logprobs; stream it, or ask for fewer"
            return self.fail(ApiError(400, message, param="max_tokens", code="response_too_large"))
        self._deltas.append(delta)
        return self._changed.set()

    def _count(self, prompt: int, output: CompletionOutput) -> None:
        metrics, now, tokens = self._metrics, time.perf_counter(), len(output.token_ids)
        self.completion_tokens += tokens
        self.entries += tokens + sum(map(len, output.logprobs or ()))
        metrics.generation_tokens.inc(tokens)
        if last := self._last_token.get((prompt, output.index)):
            for _ in range(tokens):
                metrics.time_per_token.observe((now - last) / tokens)
        else:
            metrics.time_to_first_token.observe(now - self._arrival)
        self._last_token[prompt, output.index] = now
        if output.finish_reason:
            self.unfinished -= 1
            metrics.finished.labels(output.finish_reason).inc()
            if not self.unfinished:
                metrics.request_time.observe(now - self._arrival)

"""A request while the step loop works on it, as the HTTP process sees it."""

import asyncio
import time

from engine.runtime.outputs import CompletionOutput
from engine.server.errors import ApiError
from engine.server.messages import News, Submit
from engine.server.metrics import Metrics
from engine.server.settings import MAX_HELD_ENTRIES


class Job:
    """News gathers here until the handler takes it, so a client that reads slowly delays nothing."""

    def __init__(self, order: Submit, arrival: float, metrics: Metrics) -> None:
        self.number = order.job
        self.unfinished = len(order.prompts) * order.params.n
        self.prompt_tokens = sum(map(len, order.prompts))
        self.cached_tokens = self.completion_tokens = 0
        self.error: ApiError | None = None
        self.entries = 0  # tokens and logprobs in the news that has not been taken
        self._order, self._arrival, self._metrics = order, arrival, metrics
        self._news: list[News] = []
        self._last_token: dict[tuple[int, int], float] = {}
        self._changed = asyncio.Event()

    async def wait(self, *, to_the_end: bool) -> None:
        """What came before a failure is still given out, unless all or nothing is asked for."""
        while not self._news or (to_the_end and (self.unfinished or self.error)):
            if self.error:
                raise self.error
            self._changed.clear()
            await self._changed.wait()

    def take(self) -> list[News]:
        news, self._news, self.entries = self._news, [], 0
        return news

    def fail(self, error: ApiError) -> None:
        self.error = error
        self._changed.set()

    def hear(self, news: News) -> None:
        if failed := [output for output in news.outputs if output.finish_reason == "error"]:
            return self.fail(ApiError(400, f"the grammar failed: {failed[0].stop_reason}", param="structured_outputs"))
        if news.opening:
            self.cached_tokens += news.opening.cached_tokens
            self.entries += sum(len(row) for row in news.opening.logprobs or () if row)
            self._metrics.prompt_tokens.inc(len(self._order.prompts[news.prompt]))
            self._metrics.cached_tokens.inc(news.opening.cached_tokens)
        for output in news.outputs:
            self._count(news.prompt, output)
        if self.entries > MAX_HELD_ENTRIES:
            message = f"the response holds over {MAX_HELD_ENTRIES} tokens and logprobs; stream it, or ask for fewer"
            return self.fail(ApiError(400, message, param="max_tokens", code="response_too_large"))
        self._news.append(news)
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

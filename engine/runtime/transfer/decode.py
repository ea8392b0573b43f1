"""A decode node: fetches the KV of each sequence that the scheduler has given pages and is waiting on.

A fetch belongs to one admission. Once its sequence is aborted or preempted it can store nothing more, and is closed.
"""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass
from functools import partial

from engine.runtime.completion import Completion
from engine.runtime.core import Engine
from engine.runtime.outputs import Logprobs
from engine.runtime.transfer.cargo import mismatch
from engine.runtime.transfer.link import SLICE_BYTES, Link, Silence, Terms, patiently
from engine.runtime.transfer.messages import Ask, Hello, Part, Refusal, TransferError
from engine.runtime.transfer.node import Node


@dataclass(frozen=True)
class _Fetch:
    completion: Completion
    admission: int

    @property
    def source(self) -> tuple[str, int]:
        assert self.completion.request.source
        return self.completion.request.source

    @property
    def is_wanted(self) -> bool:
        sequence = self.completion.sequence
        return sequence.awaited and bool(sequence.pages) and sequence.admissions == self.admission


class DecodeNode(Node):
    """`fail` is told, within `tend`, of a completion whose prompt could not be fetched. Its pages are free by then."""

    def __init__(
        self,
        engine: Engine,
        terms: Terms,
        wake: Callable[[], object],
        fail: Callable[[Completion, TransferError], None],
    ) -> None:
        super().__init__(engine, terms, wake)
        self._fail = fail
        self._fetches: dict[_Fetch, Future[None]] = {}

    def tend(self) -> bool:
        changed = super().tend()
        for fetch in [fetch for fetch in self._fetches if not fetch.is_wanted]:
            self._fetches.pop(fetch).cancel()
        for sequence in self._engine.scheduler.running:
            if (
                sequence.awaited
                and (fetch := _Fetch(self._engine.live[sequence], sequence.admissions)) not in self._fetches
            ):
                request = fetch.completion.request
                scores = None if sequence.logits_from else request.params.prompt_logprobs
                ask = Ask(request.prompt, sequence.computed, scores)
                self._fetches[fetch] = asyncio.run_coroutine_threadsafe(self._fetch(fetch, ask), self._loop)
        return changed

    async def _fetch(self, fetch: _Fetch, ask: Ask) -> None:
        try:
            async with patiently(self._terms):
                reader, writer = await asyncio.open_connection(*fetch.source, limit=SLICE_BYTES)
            with closing(Link(reader, writer, self._terms)) as link:
                async with patiently(self._terms):
                    await self._ask(link, ask)
                link.start_beating()
                await self._receive(link, fetch, ask)
        except Exception as error:  # whatever it is, the client must not be left waiting
            if not isinstance(error, TransferError):
                logging.getLogger("engine").exception("A transfer failed")
            self._errand(partial(self._give_up, fetch, error))

    async def _ask(self, link: Link, ask: Ask) -> None:
        await link.greet(listening=False)
        await link.send(Hello(self._cargo.facts))
        hello, _ = await link.receive(Hello)
        if difference := mismatch(hello.facts, self._cargo.facts):
            raise TransferError(difference)
        await link.send(ask)

    async def _receive(self, link: Link, fetch: _Fetch, ask: Ask) -> None:
        missing, scores = len(ask.prompt) - 1 - ask.held, list[Logprobs | None]()
        due_scores = 0 if ask.scores is None else len(ask.prompt) - 1
        while True:
            part, rows = await link.receive(Part | Refusal, self._cargo.size(self._frame_tokens))
            if isinstance(part, Refusal):
                raise TransferError(part.message, part.status)
            missing -= part.tokens
            scores += part.scores
            last = part.cached is not None
            if last:
                fits = not missing and len(scores) == due_scores
            else:
                fits = missing >= 0 and len(scores) <= due_scores and not part.tokens % self._block_size
            if not fits or len(rows) != self._cargo.size(part.tokens):
                raise TransferError("it sent rows or logprobs that do not fit the prompt")
            if part.tokens or last:
                await self._errand(partial(self._store, fetch, part, rows, scores))
            if last:
                return

    # The rest runs between steps.

    def _store(self, fetch: _Fetch, part: Part, rows: bytearray, scores: list[Logprobs | None]) -> bool:
        if fetch.is_wanted:
            sequence = fetch.completion.sequence
            self._cargo.write(sequence.pages[sequence.computed // self._block_size :], part.tokens, rows)
            self._engine.scheduler.receive(sequence, part.tokens, last=part.cached is not None)
            self.traffic.tokens += part.tokens
            self.traffic.bytes += len(rows)
            if part.cached is not None:
                sequence.cached = part.cached
                fetch.completion.prompt_logprobs += scores
                self.traffic.transfers += 1
        return True

    def _give_up(self, fetch: _Fetch, cause: Exception) -> bool:
        if not fetch.is_wanted:
            return True
        live, scheduler = self._engine.live, self._engine.scheduler
        (host, port), doomed = fetch.source, [fetch.completion]
        if isinstance(cause, Silence):  # or each in the queue would wait out the time-out in its turn
            queued = (live[sequence] for sequence in scheduler.waiting)
            doomed += [
                own for own in queued if own.request.source == fetch.source and scheduler.must_fetch(own.sequence)
            ]
        status = cause.status if isinstance(cause, TransferError) else 502
        error = TransferError(f"no KV came from the prefill node at {host} port {port}: {cause}", status)
        for completion in doomed:
            if completion.sequence in live:  # `fail` may have removed its siblings
                self.traffic.failures += 1
                self._engine.remove(completion)
                self._fail(completion, error)
        return True

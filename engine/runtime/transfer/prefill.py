"""A prefill node: computes the prompts that decode nodes ask for, and sends each page once it is full.

A prompt holds its pages only while its connection is open.
"""

import asyncio
import logging
import socket
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial

from engine.program.backend import Rows
from engine.runtime.completion import Completion
from engine.runtime.core import Engine
from engine.runtime.transfer.cargo import mismatch
from engine.runtime.transfer.link import Hangup, Link, Terms, patiently
from engine.runtime.transfer.messages import Ask, Hello, Part, Refusal, TransferError
from engine.runtime.transfer.node import Node
from engine.spec import EngineError, SamplingParams

_WINDOW_STEPS = 4  # steps' worth of rows that are copied out for sending at a time, among all prompts
_SCORES_A_PART = 1024

Frames = list[tuple[Part, list[Rows]]]


@dataclass
class _Export:
    ask: Ask
    sent: int  # leading tokens that the decode node has, or that are on their way
    scored: int = 1  # the first token has no score
    completion: Completion | None = None
    over: bool = False


class PrefillNode(Node):
    def __init__(
        self, engine: Engine, terms: Terms, wake: Callable[[], object], listener: socket.socket, max_queue_length: int
    ) -> None:
        super().__init__(engine, terms, wake)
        self._max_queue_length = max_queue_length
        self._listening = asyncio.run_coroutine_threadsafe(self._listen(listener), self._loop)

    async def _listen(self, listener: socket.socket) -> None:
        async with await asyncio.start_server(self._answer, sock=listener, backlog=socket.SOMAXCONN):
            await self._closing.wait()

    async def _answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(Link(reader, writer, self._terms)) as link, suppress(asyncio.CancelledError):
            try:
                async with patiently(self._terms):  # for all of it, so that a stranger cannot linger
                    ask = await self._hear(link)
                await self._export(link, _Export(ask, ask.held))
            except Hangup:
                return  # as every transfer ends
            except TransferError as error:
                peer = (writer.get_extra_info("peername") or ["an unknown address"])[0]
                logging.getLogger("engine").warning("A transfer to %s failed: %s", peer, error)
                self.traffic.failures += 1
                self._wake()

    async def _hear(self, link: Link) -> Ask:
        await link.greet(listening=True)
        hello, _ = await link.receive(Hello)
        await link.send(Hello(self._cargo.facts))
        if difference := mismatch(self._cargo.facts, hello.facts):
            raise TransferError(difference)
        ask: Ask = (await link.receive(Ask))[0]
        if ask.held % self._block_size or ask.held >= len(ask.prompt):
            raise TransferError(f"it claims to hold {ask.held} tokens of a prompt of {len(ask.prompt)}")
        return ask

    async def _export(self, link: Link, export: _Export) -> None:
        """The decode node has no more to say. It hangs up when it has all, or wants no more."""
        link.start_beating()
        both = asyncio.create_task(self._send(link, export)), asyncio.create_task(link.receive(None))
        try:
            await asyncio.gather(*both)
        finally:
            for task in both:
                task.cancel()
            self._errand(partial(self._drop, export))

    async def _send(self, link: Link, export: _Export) -> None:
        while not export.over:
            frames = await self._errand(partial(self._collect, export))
            while frames:  # each is let go once it is sent
                await link.send(*frames.pop(0))

    # The rest runs between steps.

    def _collect(self, export: _Export) -> Frames | list[tuple[Refusal, list[Rows]]] | None:
        if export.over:
            return []
        if export.completion is None:
            return self._begin(export)
        sequence, scores, frames = export.completion.sequence, export.completion.prompt_logprobs, Frames()
        for first in range(export.scored, len(scores), _SCORES_A_PART):
            frames.append((Part(scores=scores[first : first + _SCORES_A_PART]), []))
        export.scored = len(scores)
        size, end = self._block_size, len(sequence.tokens) - 1
        ready = min(sequence.computed, export.sent + self._window())
        ready -= 0 if ready == end else ready % size
        while export.sent < ready:
            tokens = min(ready - export.sent, self._frame_tokens)
            frames.append((Part(tokens), self._cargo.read(sequence.pages[export.sent // size :], tokens)))
            export.sent += tokens
            self.traffic.tokens += tokens
            self.traffic.bytes += self._cargo.size(tokens)
        if sequence.computed == export.sent == end:
            frames = frames or [(Part(), [])]
            frames[-1][0].cached = sequence.cached or 0
            self.traffic.transfers += 1
            self.traffic.prompt_tokens += len(sequence.tokens)
            self.traffic.cached_tokens += sequence.cached or 0
            export.over = True
        return frames or None

    def _window(self) -> int:
        """A prompt's share, in tokens. Many may hold the same cached pages, so the pool does not bound their copies."""
        scheduler = self._engine.scheduler
        share = _WINDOW_STEPS * scheduler.budget.max_step_tokens // max(len(scheduler.running), 1)
        return max(share, self._frame_tokens)

    def _begin(self, export: _Export) -> list[tuple[Refusal, list[Rows]]]:
        scheduler, ask = self._engine.scheduler, export.ask
        if len(self._engine.live) >= scheduler.budget.max_num_seqs + self._max_queue_length:
            refusal = Refusal(f"its queue is full, at a --max-queue-length of {self._max_queue_length}", 429)
        else:
            try:
                params = SamplingParams(max_tokens=1, prompt_logprobs=ask.scores)
                request = self._engine.intake.prompt({"prompt_token_ids": ask.prompt}, params)
                (export.completion,) = self._engine.add(request)
                return []
            except EngineError as error:
                refusal = Refusal(str(error), 400)
        export.over = True
        return [(refusal, [])]

    def _drop(self, export: _Export) -> bool:
        export.over = True
        if export.completion:
            self._engine.remove(export.completion)
        return True

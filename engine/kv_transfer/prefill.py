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

from engine.config import EngineError, SamplingParams
from engine.frontend.output_processor import CompletionState
from engine.kv_transfer.kv_codec import PromptSpan, describe_mismatch
from engine.kv_transfer.messages import Handshake, KVChunk, KVRefusal, KVRequest, TransferError
from engine.kv_transfer.node import TransferEngine, TransferNode
from engine.kv_transfer.transport import PeerDisconnectedError, Transport, TransportConfig, with_peer_timeout
from engine.program.backend import KVRows

_WINDOW_STEPS = 4  # steps' worth of rows that are copied out for sending at a time, among all prompts
_SCORES_A_PART = 1024

Frames = list[tuple[KVChunk, list[KVRows]]]


@dataclass
class _Export:
    kv_request: KVRequest
    sent: int  # leading tokens that the decode node has, or that are on their way
    scored: int = 1  # the first token has no score
    completion: CompletionState | None = None
    over: bool = False


class PrefillNode(TransferNode):
    def __init__(
        self,
        engine: TransferEngine,
        transport_config: TransportConfig,
        wake: Callable[[], object],
        listener: socket.socket,
        max_queue_length: int,
    ) -> None:
        super().__init__(engine, transport_config, wake)
        self._max_queue_length = max_queue_length
        self._listening = asyncio.run_coroutine_threadsafe(self._listen(listener), self._loop)

    async def _listen(self, listener: socket.socket) -> None:
        async with await asyncio.start_server(self._answer, sock=listener, backlog=socket.SOMAXCONN):
            await self._closing.wait()

    async def _answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(Transport(reader, writer, self._transport_config)) as transport, suppress(asyncio.CancelledError):
            try:
                async with with_peer_timeout(self._transport_config):  # for all of it, so that a stranger cannot linger
                    kv_request = await self._hear(transport)
                await self._export(transport, _Export(kv_request, kv_request.held))
            except PeerDisconnectedError:
                return  # as every transfer ends
            except TransferError as error:
                peer = (writer.get_extra_info("peername") or ["an unknown address"])[0]
                logging.getLogger("engine").warning("A transfer to %s failed: %s", peer, error)
                self.transfer_stats.failures += 1
                self._wake()

    async def _hear(self, transport: Transport) -> KVRequest:
        await transport.authenticate(listening=True)
        hello, _ = await transport.receive(Handshake)
        await transport.send(Handshake(self._kv_codec.fingerprint))
        if difference := describe_mismatch(self._kv_codec.fingerprint, hello.fingerprint):
            raise TransferError(difference)
        kv_request: KVRequest = (await transport.receive(KVRequest))[0]
        if kv_request.held % self._block_size or kv_request.held >= len(kv_request.prompt):
            raise TransferError(f"it claims to hold {kv_request.held} tokens of a prompt of {len(kv_request.prompt)}")
        return kv_request

    async def _export(self, transport: Transport, export: _Export) -> None:
        """The decode node has no more to say. It hangs up when it has all, or wants no more."""
        transport.start_heartbeat()
        both = asyncio.create_task(self._send(transport, export)), asyncio.create_task(transport.receive(None))
        try:
            await asyncio.gather(*both)
        finally:
            for task in both:
                task.cancel()
            self._run_between_steps(partial(self._drop, export))

    async def _send(self, transport: Transport, export: _Export) -> None:
        while not export.over:
            frames = await self._run_between_steps(partial(self._collect, export))
            while frames:  # each is let go once it is sent
                await transport.send(*frames.pop(0))

    # The rest runs between steps.

    def _collect(self, export: _Export) -> Frames | list[tuple[KVRefusal, list[KVRows]]] | None:
        if export.over:
            return []
        if export.completion is None:
            return self._begin(export)
        sequence, scores, frames = export.completion.sequence, export.completion.prompt_logprobs, Frames()
        for first in range(export.scored, len(scores), _SCORES_A_PART):
            frames.append((KVChunk(scores=scores[first : first + _SCORES_A_PART]), []))
        export.scored = len(scores)
        size, end = self._block_size, len(sequence.tokens) - 1
        ready = min(sequence.num_computed_tokens, export.sent + self._window())
        ready -= 0 if ready == end else ready % size
        while export.sent < ready:
            tokens = min(ready - export.sent, self._frame_tokens)
            span = PromptSpan(export.sent, export.sent + tokens, len(sequence.tokens))
            frames.append((KVChunk(tokens), self._kv_codec.read(sequence.pages, span)))
            export.sent += tokens
            self.transfer_stats.tokens += tokens
            self.transfer_stats.bytes += self._kv_codec.size(span)
        if sequence.num_computed_tokens == export.sent == end:
            frames = frames or [(KVChunk(), [])]
            frames[-1][0].cached = sequence.num_cached_tokens or 0
            self.transfer_stats.transfers += 1
            self.transfer_stats.prompt_tokens += len(sequence.tokens)
            self.transfer_stats.cached_tokens += sequence.num_cached_tokens or 0
            export.over = True
        return frames or None

    def _window(self) -> int:
        """A prompt's share, in tokens. Many may hold the same cached pages, so the pool does not bound their copies."""
        scheduler = self._engine.scheduler
        share = _WINDOW_STEPS * scheduler.budget.max_step_tokens // max(len(scheduler.running), 1)
        return max(share, self._frame_tokens)

    def _begin(self, export: _Export) -> list[tuple[KVRefusal, list[KVRows]]]:
        scheduler, kv_request = self._engine.scheduler, export.kv_request
        if len(self._engine.active_completions) >= scheduler.budget.max_num_seqs + self._max_queue_length:
            refusal = KVRefusal(f"its queue is full, at a --max-queue-length of {self._max_queue_length}", 429)
        else:
            try:
                params = SamplingParams(max_tokens=1, prompt_logprobs=kv_request.scores)
                request = self._engine.input_processor.prompt({"prompt_token_ids": kv_request.prompt}, params)
                (export.completion,) = self._engine.add(request)
                return []
            except EngineError as error:
                refusal = KVRefusal(str(error), 400)
        export.over = True
        return [(refusal, [])]

    def _drop(self, export: _Export) -> bool:
        export.over = True
        if export.completion:
            self._engine.remove(export.completion)
        return True

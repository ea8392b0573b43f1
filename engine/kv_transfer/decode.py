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

from engine.frontend.output_processor import CompletionState
from engine.frontend.outputs import Logprobs
from engine.kv_transfer.kv_codec import PromptSpan, describe_mismatch
from engine.kv_transfer.messages import Handshake, KVChunk, KVRefusal, KVRequest, TransferError
from engine.kv_transfer.node import TransferEngine, TransferNode
from engine.kv_transfer.transport import SLICE_BYTES, PeerTimeoutError, Transport, TransportConfig, with_peer_timeout


@dataclass(frozen=True)
class _Fetch:
    completion: CompletionState
    admission: int

    @property
    def source(self) -> tuple[str, int]:
        assert self.completion.request.prefill_address
        return self.completion.request.prefill_address

    @property
    def is_wanted(self) -> bool:
        sequence = self.completion.sequence
        return sequence.awaits_remote_kv and bool(sequence.pages) and sequence.num_admissions == self.admission


class DecodeNode(TransferNode):
    """`run_callbacks` calls `fail` for a completion whose prompt could not be fetched, after freeing its pages."""

    def __init__(
        self,
        engine: TransferEngine,
        transport_config: TransportConfig,
        wake: Callable[[], object],
        fail: Callable[[CompletionState, TransferError], None],
    ) -> None:
        super().__init__(engine, transport_config, wake)
        self._fail = fail
        self._fetches: dict[_Fetch, Future[None]] = {}

    def run_callbacks(self) -> bool:
        changed = super().run_callbacks()
        for fetch in [fetch for fetch in self._fetches if not fetch.is_wanted]:
            self._fetches.pop(fetch).cancel()
        for sequence in self._engine.scheduler.running:
            if (
                sequence.awaits_remote_kv
                and (fetch := _Fetch(self._engine.active_completions[sequence], sequence.num_admissions))
                not in self._fetches
            ):
                request = fetch.completion.request
                scores = None if sequence.first_logits_position else request.params.prompt_logprobs
                kv_request = KVRequest(request.prompt, sequence.num_computed_tokens, scores)
                self._fetches[fetch] = asyncio.run_coroutine_threadsafe(self._fetch(fetch, kv_request), self._loop)
        return changed

    async def _fetch(self, fetch: _Fetch, kv_request: KVRequest) -> None:
        try:
            async with with_peer_timeout(self._transport_config):
                reader, writer = await asyncio.open_connection(*fetch.source, limit=SLICE_BYTES)
            with closing(Transport(reader, writer, self._transport_config)) as transport:
                async with with_peer_timeout(self._transport_config):
                    await self._ask(transport, kv_request)
                transport.start_heartbeat()
                await self._receive(transport, fetch, kv_request)
        except Exception as error:  # whatever it is, the client must not be left waiting
            if not isinstance(error, TransferError):
                logging.getLogger("engine").exception("A transfer failed")
            self._run_between_steps(partial(self._give_up, fetch, error))

    async def _ask(self, transport: Transport, kv_request: KVRequest) -> None:
        await transport.authenticate(listening=False)
        await transport.send(Handshake(self._kv_codec.fingerprint))
        hello, _ = await transport.receive(Handshake)
        if difference := describe_mismatch(hello.fingerprint, self._kv_codec.fingerprint):
            raise TransferError(difference)
        await transport.send(kv_request)

    async def _receive(self, transport: Transport, fetch: _Fetch, kv_request: KVRequest) -> None:
        missing, scores = len(kv_request.prompt) - 1 - kv_request.held, list[Logprobs | None]()
        due_scores = 0 if kv_request.scores is None else len(kv_request.prompt) - 1
        while True:
            part, rows = await transport.receive(
                KVChunk | KVRefusal, self._kv_codec.max_token_bytes * self._frame_tokens
            )
            if isinstance(part, KVRefusal):
                raise TransferError(part.message, part.status)
            start = len(kv_request.prompt) - 1 - missing
            span = PromptSpan(start, start + part.tokens, len(kv_request.prompt))
            missing -= part.tokens
            scores += part.scores
            last = part.cached is not None
            if last:
                fits = not missing and len(scores) == due_scores
            else:
                fits = missing >= 0 and len(scores) <= due_scores and not part.tokens % self._block_size
            if not fits or len(rows) != self._kv_codec.size(span):
                raise TransferError("it sent rows or logprobs that do not fit the prompt")
            if part.tokens or last:
                await self._run_between_steps(partial(self._store, fetch, part, span, rows, scores))
            if last:
                return

    # The rest runs between steps.

    def _store(
        self, fetch: _Fetch, part: KVChunk, span: PromptSpan, rows: bytearray, scores: list[Logprobs | None]
    ) -> bool:
        if fetch.is_wanted:
            sequence = fetch.completion.sequence
            self._kv_codec.write(sequence.pages, span, rows)
            self._engine.scheduler.receive_remote_kv(sequence, part.tokens, last=part.cached is not None)
            self.transfer_stats.tokens += part.tokens
            self.transfer_stats.bytes += len(rows)
            if part.cached is not None:
                sequence.num_cached_tokens = part.cached
                fetch.completion.prompt_logprobs += scores
                self.transfer_stats.transfers += 1
        return True

    def _give_up(self, fetch: _Fetch, cause: Exception) -> bool:
        if not fetch.is_wanted:
            return True
        live, scheduler = self._engine.active_completions, self._engine.scheduler
        (host, port), doomed = fetch.source, [fetch.completion]
        if isinstance(cause, PeerTimeoutError):  # or each in the queue would wait out the time-out in its turn
            queued = (live[sequence] for sequence in scheduler.waiting)
            doomed += [
                own
                for own in queued
                if own.request.prefill_address == fetch.source and scheduler.must_fetch(own.sequence)
            ]
        status = cause.status if isinstance(cause, TransferError) else 502
        error = TransferError(f"no KV came from the prefill node at {host} port {port}: {cause}", status)
        for completion in doomed:
            if completion.sequence in live:  # `fail` may have removed its siblings
                self.transfer_stats.failures += 1
                self._engine.remove(completion)
                self._fail(completion, error)
        return True

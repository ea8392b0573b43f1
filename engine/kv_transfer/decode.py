"""The decode node: fetches the KV of each prompt for which the scheduler has allocated pages.

A fetch belongs to one admission of a sequence. After the sequence is aborted or preempted, its pages may belong to
another sequence, so the fetch stores nothing more and is cancelled.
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
from engine.kv_transfer.transport import IO_CHUNK_BYTES, PeerTimeoutError, Transport, TransportConfig, with_peer_timeout


@dataclass(frozen=True)
class _Fetch:
    """Identifies the transfer for one admission of one completion."""

    completion: CompletionState
    admission: int  # the sequence's `num_admissions` when the fetch started

    @property
    def prefill_address(self) -> tuple[str, int]:
        assert self.completion.request.prefill_address
        return self.completion.request.prefill_address

    @property
    def is_still_needed(self) -> bool:
        sequence = self.completion.sequence
        return sequence.awaits_remote_kv and bool(sequence.pages) and sequence.num_admissions == self.admission


class DecodeNode(TransferNode):
    """If a prompt's KV cannot be fetched, `run_callbacks` frees the completion's pages and calls `on_failure`."""

    def __init__(
        self,
        engine: TransferEngine,
        transport_config: TransportConfig,
        wake: Callable[[], object],
        on_failure: Callable[[CompletionState, TransferError], None],
    ) -> None:
        super().__init__(engine, transport_config, wake)
        self._on_failure = on_failure
        self._fetches: dict[_Fetch, Future[None]] = {}

    def run_callbacks(self) -> bool:
        """Also cancels the fetches that are no longer needed, and starts one for each newly admitted sequence."""
        engine_changed = super().run_callbacks()
        for fetch in list(self._fetches):
            if not fetch.is_still_needed:
                self._fetches.pop(fetch).cancel()
        for sequence in self._engine.scheduler.running:
            if sequence.awaits_remote_kv:
                fetch = _Fetch(self._engine.active_completions[sequence], sequence.num_admissions)
                if fetch not in self._fetches:
                    self._start_fetch(fetch)
        return engine_changed

    def _start_fetch(self, fetch: _Fetch) -> None:
        request = fetch.completion.request
        sequence = fetch.completion.sequence
        needs_prompt_logprobs = sequence.first_logits_position == 0
        prompt_logprobs = request.params.prompt_logprobs if needs_prompt_logprobs else None
        kv_request = KVRequest(
            request.prompt, sequence.num_computed_tokens, prompt_logprobs, request.priority, request.cache_salt
        )
        self._fetches[fetch] = asyncio.run_coroutine_threadsafe(self._run_fetch(fetch, kv_request), self._loop)

    # These coroutines run on the network thread.

    async def _run_fetch(self, fetch: _Fetch, kv_request: KVRequest) -> None:
        try:
            async with with_peer_timeout(self._transport_config):
                reader, writer = await asyncio.open_connection(*fetch.prefill_address, limit=IO_CHUNK_BYTES)
            with closing(Transport(reader, writer, self._transport_config)) as transport:
                async with with_peer_timeout(self._transport_config):
                    await self._send_request(transport, kv_request)
                transport.start_heartbeat()
                await self._receive_chunks(transport, fetch, kv_request)
        except Exception as error:  # even after a bug, the client must not be left waiting
            if not isinstance(error, TransferError):
                logging.getLogger("engine").exception("A KV transfer failed")
            self._run_between_steps(partial(self._fail_fetch, fetch, error))

    async def _send_request(self, transport: Transport, kv_request: KVRequest) -> None:
        await transport.authenticate(listening=False)
        await transport.send(Handshake(self._kv_codec.fingerprint))
        handshake, _ = await transport.receive(Handshake)
        mismatch = describe_mismatch(handshake.fingerprint, self._kv_codec.fingerprint)
        if mismatch:
            raise TransferError(mismatch)
        await transport.send(kv_request)

    async def _receive_chunks(self, transport: Transport, fetch: _Fetch, kv_request: KVRequest) -> None:
        """Checks each chunk against the request, and waits until it has been stored before reading the next."""
        max_payload_bytes = self._kv_codec.max_token_bytes * self._max_chunk_tokens
        position = kv_request.num_local_tokens
        end_position = len(kv_request.prompt) - 1
        prompt_logprobs: list[Logprobs | None] = []
        num_expected_logprobs = 0 if kv_request.prompt_logprobs is None else end_position
        while True:
            chunk, payload = await transport.receive(KVChunk | KVRefusal, max_payload_bytes)
            if isinstance(chunk, KVRefusal):
                raise TransferError(chunk.message, chunk.status)
            span = PromptSpan(position, position + chunk.num_tokens, len(kv_request.prompt))
            position = span.stop
            prompt_logprobs += chunk.prompt_logprobs

            if chunk.is_last:
                is_valid = position == end_position and len(prompt_logprobs) == num_expected_logprobs
            else:
                has_whole_pages = chunk.num_tokens % self._block_size == 0
                is_within_prompt = position <= end_position and len(prompt_logprobs) <= num_expected_logprobs
                is_valid = has_whole_pages and is_within_prompt
            if not is_valid or len(payload) != self._kv_codec.size(span):
                raise TransferError("it sent KV or logprobs that do not fit the prompt")

            if chunk.num_tokens or chunk.is_last:
                await self._run_between_steps(partial(self._store_chunk, fetch, chunk, span, payload, prompt_logprobs))
            if chunk.is_last:
                return

    # These callbacks run on the engine's thread, between steps. Returning True marks them as done.

    def _store_chunk(
        self,
        fetch: _Fetch,
        chunk: KVChunk,
        span: PromptSpan,
        payload: bytearray,
        prompt_logprobs: list[Logprobs | None],
    ) -> bool:
        if not fetch.is_still_needed:
            return True
        sequence = fetch.completion.sequence
        self._kv_codec.write(sequence.pages, span, payload)
        self._engine.scheduler.receive_remote_kv(sequence, chunk.num_tokens, last=chunk.is_last)
        self.transfer_stats.tokens += chunk.num_tokens
        self.transfer_stats.bytes += len(payload)
        if chunk.is_last:
            sequence.num_cached_tokens = chunk.num_cached_tokens
            fetch.completion.prompt_logprobs += prompt_logprobs
            self.transfer_stats.transfers += 1
        return True

    def _fail_fetch(self, fetch: _Fetch, cause: Exception) -> bool:
        if not fetch.is_still_needed:
            return True
        failed_completions = [fetch.completion]
        if isinstance(cause, PeerTimeoutError):
            # Otherwise the queued requests for the same node would each wait for the whole timeout, one after another.
            failed_completions += self._queued_completions_that_need(fetch.prefill_address)

        host, port = fetch.prefill_address
        status = cause.status if isinstance(cause, TransferError) else 502
        error = TransferError(f"no KV came from the prefill node at {host} port {port}: {cause}", status)
        for completion in failed_completions:
            # `on_failure` may have removed the other completions of the same request.
            if completion.sequence in self._engine.active_completions:
                self.transfer_stats.failures += 1
                self._engine.remove(completion)
                self._on_failure(completion, error)
        return True

    def _queued_completions_that_need(self, prefill_address: tuple[str, int]) -> list[CompletionState]:
        scheduler = self._engine.scheduler
        completions = []
        for sequence in scheduler.waiting:
            completion = self._engine.active_completions[sequence]
            if completion.request.prefill_address == prefill_address and scheduler.must_fetch(sequence):
                completions.append(completion)
        return completions

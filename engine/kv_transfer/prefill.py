"""The prefill node: computes the prompts that decode nodes ask for, and sends each page as soon as it is full.

Each prompt has its own connection, and holds its pages only while that connection is open.
"""

import asyncio
import logging
import socket
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import partial

from engine.config import EngineError, SamplingParams
from engine.frontend.output_processor import CompletionState
from engine.kv_transfer.kv_codec import PromptSpan, describe_mismatch
from engine.kv_transfer.messages import Handshake, KVChunk, KVRefusal, KVRequest, TransferError
from engine.kv_transfer.node import TransferEngine, TransferNode
from engine.kv_transfer.transport import PeerDisconnectedError, Transport, TransportConfig, with_peer_timeout
from engine.program.backend import KVRows
from engine.scheduling.sequence import TokenSequence

# KV is copied out of the cache to be sent. All prompts together copy at most this many steps' worth of tokens at a
# time. The value is an estimate: a larger one sends a prefix hit in fewer rounds, and takes more memory.
_SEND_BUFFER_STEPS = 4
_LOGPROBS_PER_CHUNK = 1024  # keeps a chunk's message far below transport.MAX_MESSAGE_BYTES

# Messages, each with its payload.
ChunkFrames = list[tuple[KVChunk, list[KVRows]]]
RefusalFrames = list[tuple[KVRefusal, list[KVRows]]]


@dataclass
class _Transfer:
    """The progress of one prompt."""

    kv_request: KVRequest
    num_sent_tokens: int  # the leading tokens whose KV the decode node has, or that are on their way
    num_sent_logprobs: int = 1  # the first token has no logprob, so its entry is never sent
    completion: CompletionState | None = None  # None until the prompt has been added to the engine
    is_finished: bool = False  # nothing more is to be sent


class PrefillNode(TransferNode):
    """Accepts connections on `listener`. It refuses a prompt if `max_queue_length` others are waiting to start."""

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
        self._server_task = asyncio.run_coroutine_threadsafe(self._serve(listener), self._loop)

    # These coroutines run on the network thread.

    async def _serve(self, listener: socket.socket) -> None:
        async with await asyncio.start_server(self._handle_connection, sock=listener, backlog=socket.SOMAXCONN):
            await self._closing.wait()

    async def _handle_connection(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(Transport(reader, writer, self._transport_config)) as transport, suppress(asyncio.CancelledError):
            try:
                # One timeout covers the whole handshake, so that a peer without the key cannot keep a connection open.
                async with with_peer_timeout(self._transport_config):
                    kv_request = await self._receive_request(transport)
                await self._run_transfer(transport, _Transfer(kv_request, kv_request.num_local_tokens))
            except PeerDisconnectedError:
                return  # this is also how a successful transfer ends
            except TransferError as error:
                peer_address = writer.get_extra_info("peername")
                peer = peer_address[0] if peer_address else "an unknown address"
                logging.getLogger("engine").warning("A KV transfer to %s failed: %s", peer, error)
                self.transfer_stats.failures += 1
                self._wake()

    async def _receive_request(self, transport: Transport) -> KVRequest:
        await transport.authenticate(listening=True)
        handshake, _ = await transport.receive(Handshake)
        await transport.send(Handshake(self._kv_codec.fingerprint))
        mismatch = describe_mismatch(self._kv_codec.fingerprint, handshake.fingerprint)
        if mismatch:
            raise TransferError(mismatch)

        kv_request, _ = await transport.receive(KVRequest)
        assert isinstance(kv_request, KVRequest)
        num_local_tokens = kv_request.num_local_tokens
        if num_local_tokens % self._block_size or num_local_tokens >= len(kv_request.prompt):
            raise TransferError(
                f"it claims to hold {num_local_tokens} tokens of a prompt of {len(kv_request.prompt)}; "
                f"expected a multiple of {self._block_size} that is less than the prompt's length"
            )
        return kv_request

    async def _run_transfer(self, transport: Transport, transfer: _Transfer) -> None:
        """Sends chunks until the decode node disconnects, which it does when it has them all or wants no more."""
        transport.start_heartbeat()
        sending = asyncio.create_task(self._send_frames(transport, transfer))
        watching = asyncio.create_task(transport.receive(None))  # only heartbeats are left to come, so this raises
        try:
            await asyncio.gather(sending, watching)
        finally:
            sending.cancel()
            watching.cancel()
            self._run_between_steps(partial(self._remove_prompt, transfer))

    async def _send_frames(self, transport: Transport, transfer: _Transfer) -> None:
        while not transfer.is_finished:
            frames = await self._run_between_steps(partial(self._next_frames, transfer))
            while frames:  # popping frees each payload as soon as it has been sent
                await transport.send(*frames.pop(0))

    # These methods run on the engine's thread, between steps.

    def _next_frames(self, transfer: _Transfer) -> ChunkFrames | RefusalFrames | None:
        """Returns what can be sent now, or None to be called again after the next step."""
        if transfer.is_finished:
            return []
        if transfer.completion is None:
            refusal = self._add_prompt(transfer)
            if refusal is None:
                return []
            transfer.is_finished = True
            return RefusalFrames([(refusal, [])])

        sequence = transfer.completion.sequence
        frames = self._logprob_frames(transfer, transfer.completion) + self._kv_frames(transfer, sequence)
        if sequence.num_computed_tokens == transfer.num_sent_tokens == len(sequence.tokens) - 1:
            if not frames:
                frames.append((KVChunk(), []))
            last_chunk, _ = frames[-1]
            last_chunk.num_cached_tokens = sequence.num_cached_tokens or 0
            self.transfer_stats.transfers += 1
            self.transfer_stats.prompt_tokens += len(sequence.tokens)
            self.transfer_stats.cached_tokens += last_chunk.num_cached_tokens
            transfer.is_finished = True
        return frames or None

    def _logprob_frames(self, transfer: _Transfer, completion: CompletionState) -> ChunkFrames:
        logprobs = completion.prompt_logprobs
        frames: ChunkFrames = []
        for start in range(transfer.num_sent_logprobs, len(logprobs), _LOGPROBS_PER_CHUNK):
            frames.append((KVChunk(prompt_logprobs=logprobs[start : start + _LOGPROBS_PER_CHUNK]), []))
        transfer.num_sent_logprobs = len(logprobs)
        return frames

    def _kv_frames(self, transfer: _Transfer, sequence: TokenSequence) -> ChunkFrames:
        """Copies out the computed pages that have not been sent. Only the prompt's last page may be partly filled."""
        stop = min(sequence.num_computed_tokens, transfer.num_sent_tokens + self._send_buffer_tokens())
        if stop != len(sequence.tokens) - 1:
            stop -= stop % self._block_size

        frames: ChunkFrames = []
        while transfer.num_sent_tokens < stop:
            start = transfer.num_sent_tokens
            num_tokens = min(stop - start, self._max_chunk_tokens)
            span = PromptSpan(start, start + num_tokens, len(sequence.tokens))
            frames.append((KVChunk(num_tokens), self._kv_codec.read(sequence.pages, span)))
            transfer.num_sent_tokens = span.stop
            self.transfer_stats.tokens += num_tokens
            self.transfer_stats.bytes += self._kv_codec.size(span)
        return frames

    def _send_buffer_tokens(self) -> int:
        """Returns how many tokens one prompt may copy out at a time.

        The size of the KV cache does not bound these copies, because many prompts can share the same cached pages.
        """
        scheduler = self._engine.scheduler
        tokens_per_prompt = _SEND_BUFFER_STEPS * scheduler.budget.max_step_tokens // max(len(scheduler.running), 1)
        return max(tokens_per_prompt, self._max_chunk_tokens)

    def _add_prompt(self, transfer: _Transfer) -> KVRefusal | None:
        """Adds the prompt to the engine, or returns the reason why it cannot be added."""
        max_prompts = self._engine.scheduler.budget.max_num_seqs + self._max_queue_length
        if len(self._engine.active_completions) >= max_prompts:
            return KVRefusal(f"its queue is full, at a --max-queue-length of {self._max_queue_length}", 429)
        try:
            kv_request = transfer.kv_request
            params = SamplingParams(max_tokens=1, prompt_logprobs=kv_request.prompt_logprobs)
            prompt = {"prompt_token_ids": kv_request.prompt, "cache_salt": kv_request.cache_salt}
            request = self._engine.input_processor.prompt(prompt, params)
            # The decode node's scheduling policy has decided whether the request may have a priority.
            (transfer.completion,) = self._engine.add(replace(request, priority=kv_request.priority))
        except EngineError as error:
            return KVRefusal(str(error), 400)
        return None

    def _remove_prompt(self, transfer: _Transfer) -> bool:
        transfer.is_finished = True
        if transfer.completion:
            self._engine.remove(transfer.completion)
        return True

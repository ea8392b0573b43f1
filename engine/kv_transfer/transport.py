"""A TCP connection between two nodes. Its frames are limited in size, typed and authenticated, but not encrypted.

    frame = lengths of the message and the payload | MAC | message (MessagePack) | payload | MAC

Each side sends a random nonce. The key of each direction is derived from the shared key and both nonces, and each MAC
(HMAC-SHA256) also covers its sequence number. So a frame cannot be forged, changed, dropped, reflected or replayed.

An empty frame is a heartbeat. It distinguishes a node that is only busy from one that has frozen.
"""

import asyncio
import hmac
import itertools
import secrets
import struct
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import msgspec

from engine.kv_transfer.messages import TransferError
from engine.program.backend import KVRows

GREETING = b"paddock kv 3\n"  # the number is the protocol's version
MAX_MESSAGE_BYTES = 16 << 20  # enough for a prompt of three million tokens
IO_CHUNK_BYTES = 1 << 20  # the most that one read or write on the socket moves
HEARTBEAT_SECONDS = 1.0
_NONCE_BYTES = 32
_MAC_BYTES = 32
_LENGTHS = struct.Struct("!IQ")


@dataclass(frozen=True)
class TransportConfig:
    key: bytes = field(repr=False)  # the secret that both nodes share
    timeout: float  # seconds for which the other node may be silent


class PeerDisconnectedError(TransferError):
    """The connection to the other node has closed or failed."""


class PeerTimeoutError(TransferError):
    """The other node has been silent for too long. It may have frozen, or the network may be down."""


class _MacSequence:
    """Computes the MACs of one direction of a connection. Both ends must compute them in the same order."""

    def __init__(self, key: bytes) -> None:
        self._key = key
        self._sequence_numbers = itertools.count()

    def next(self, pieces: Iterable[bytes | bytearray | memoryview]) -> bytes:
        mac = hmac.new(self._key, next(self._sequence_numbers).to_bytes(8), "sha256")
        for piece in pieces:
            mac.update(piece)
        return mac.digest()


class Transport:
    """One end of a connection. Call `authenticate` first. Every failure is raised as a TransferError."""

    def __init__(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, transport_config: TransportConfig
    ) -> None:
        self._reader = reader
        self._writer = writer
        self._transport_config = transport_config
        self._send_lock = asyncio.Lock()  # keeps a heartbeat from being written in the middle of another frame
        self._heartbeat_task: asyncio.Task[None] | None = None
        # With no write buffer, the kernel has every frame once `send` returns, so `close` cannot discard one.
        writer.transport.set_write_buffer_limits(0)

    async def authenticate(self, *, listening: bool) -> None:
        """Exchanges nonces and derives the keys. A wrong shared key shows when the first frame arrives.

        The listening side greets first, so a decode node sends nothing to a service that is not a prefill node.
        """
        local_nonce = secrets.token_bytes(_NONCE_BYTES)
        if listening:
            await self._write([GREETING + local_nonce])
        if await self._read(len(GREETING)) != GREETING:
            raise TransferError(
                "it does not speak this version of the KV transfer protocol; run the same Paddock on both nodes"
            )
        peer_nonce = bytes(await self._read(_NONCE_BYTES))
        if not listening:
            await self._write([GREETING + local_nonce])

        nonces = local_nonce + peer_nonce if listening else peer_nonce + local_nonce
        from_listener = _MacSequence(hmac.digest(self._transport_config.key, b"down" + nonces, "sha256"))
        to_listener = _MacSequence(hmac.digest(self._transport_config.key, b"up" + nonces, "sha256"))
        self._send_macs = from_listener if listening else to_listener
        self._receive_macs = to_listener if listening else from_listener

    def start_heartbeat(self) -> None:
        self._heartbeat_task = asyncio.create_task(self._send_heartbeats())

    async def send(self, message: msgspec.Struct, rows: Sequence[KVRows] = ()) -> None:
        """Sends a message with `rows` as its payload. It has no timeout: only `receive` notices a frozen peer."""
        payload = [layer_rows.reshape(-1).data for layer_rows in rows]
        await self._send_frame(msgspec.msgpack.encode(message), payload)

    async def receive(self, message_type: object, max_payload_bytes: int = 0) -> tuple[Any, bytearray]:
        """Returns the next message and its payload, skipping heartbeats. `message_type` may be a union of types."""
        message = payload = bytearray()
        while not (message or payload):
            message, payload = await self._receive_frame(max_payload_bytes)
        try:
            return msgspec.msgpack.decode(message, type=message_type), payload
        except (ValueError, RecursionError) as error:
            raise TransferError(f"it sent an unexpected message: {error}") from None

    def close(self) -> None:
        if self._heartbeat_task:
            self._heartbeat_task.cancel()
        self._writer.transport.abort()

    async def _send_heartbeats(self) -> None:
        with suppress(PeerDisconnectedError):
            while True:
                await asyncio.sleep(HEARTBEAT_SECONDS)
                await self._send_frame(b"", [])

    async def _send_frame(self, message: bytes, payload: list[memoryview]) -> None:
        async with self._send_lock:
            lengths = _LENGTHS.pack(len(message), sum(map(len, payload)))
            header = lengths + self._send_macs.next([lengths])
            body_mac = self._send_macs.next([message, *payload])
            await self._write([header + message, *payload, body_mac])

    async def _receive_frame(self, max_payload_bytes: int) -> tuple[bytearray, bytearray]:
        lengths = await self._read(_LENGTHS.size)
        await self._verify_mac(lengths)  # done first, so that a peer without the key cannot make this node allocate
        message_bytes, payload_bytes = _LENGTHS.unpack(lengths)
        if message_bytes > MAX_MESSAGE_BYTES or payload_bytes > max_payload_bytes:
            raise TransferError(
                f"it sent a frame of {message_bytes} + {payload_bytes} bytes, which is over the limit of "
                f"{MAX_MESSAGE_BYTES} + {max_payload_bytes}"
            )
        message = await self._read(message_bytes)
        payload = await self._read(payload_bytes)
        await self._verify_mac(message, payload)
        return message, payload

    async def _verify_mac(self, *pieces: bytearray) -> None:
        """Reads the next MAC from the connection, and checks that it is the one for `pieces`."""
        if not hmac.compare_digest(await self._read(_MAC_BYTES), self._receive_macs.next(pieces)):
            raise TransferError("it sent a frame that was not made with this node's --kv-transfer-key, or was damaged")

    async def _read(self, num_bytes: int) -> bytearray:
        """Reads exactly `num_bytes`. The timeout starts again whenever some of them arrive."""
        data = bytearray()
        while len(data) < num_bytes:
            async with with_peer_timeout(self._transport_config):
                received = await self._reader.read(min(num_bytes - len(data), IO_CHUNK_BYTES))
            if not received:
                raise PeerDisconnectedError("it closed the connection")
            data += received
        return data

    async def _write(self, pieces: Iterable[bytes | memoryview]) -> None:
        for piece in pieces:
            for start in range(0, len(piece), IO_CHUNK_BYTES):
                try:
                    self._writer.write(piece[start : start + IO_CHUNK_BYTES])
                    await self._writer.drain()
                except OSError as error:
                    raise PeerDisconnectedError(f"the connection failed: {error}") from None


@asynccontextmanager
async def with_peer_timeout(transport_config: TransportConfig) -> AsyncIterator[None]:
    """Limits the time of a block, and turns its timeout or network error into a TransferError."""
    try:
        async with asyncio.timeout(transport_config.timeout):
            yield
    except TimeoutError:
        raise PeerTimeoutError(
            f"it did not answer for {transport_config.timeout:g} s, the --kv-transfer-timeout"
        ) from None
    except (OSError, UnicodeError) as error:
        raise PeerDisconnectedError(f"the connection failed: {error}") from None

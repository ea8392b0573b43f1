"""A TCP connection between two nodes, whose frames are bounded, typed and authenticated. They are not encrypted.

Each side draws a nonce, and each direction's key comes from the shared key and both nonces. A tag also covers its own
number in the stream. So a frame cannot be forged, changed, dropped, reflected, or played again here or elsewhere.

    frame = lengths of message and payload | tag | message (MessagePack) | payload | tag

An empty frame is a beat: it tells a node that is only busy from one that is frozen.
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

GREETING = b"paddock kv 2\n"  # with the protocol's version
MAX_MESSAGE_BYTES = 16 << 20  # a prompt of three million tokens
SLICE_BYTES = 1 << 20  # of reading and writing
HEARTBEAT_SECONDS = 1.0
_NONCE_BYTES = _TAG_BYTES = 32
_LENGTHS = struct.Struct("!IQ")


@dataclass(frozen=True)
class TransportConfig:
    key: bytes = field(repr=False)
    timeout: float  # seconds for which the other node may be silent


class PeerDisconnectedError(TransferError):
    """The other node has left."""


class PeerTimeoutError(TransferError):
    """The other node, or the way to it, is frozen."""


class _Tags:
    def __init__(self, key: bytes) -> None:
        self._key, self._numbers = key, itertools.count()

    def next(self, pieces: Iterable[bytes | bytearray | memoryview]) -> bytes:
        tag = hmac.new(self._key, next(self._numbers).to_bytes(8), "sha256")
        for piece in pieces:
            tag.update(piece)
        return tag.digest()


class Transport:
    """Every fault is a TransferError, whose message speaks of the other node as "it"."""

    def __init__(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, transport_config: TransportConfig
    ) -> None:
        self._reader, self._writer, self._transport_config = reader, writer, transport_config
        self._sending = asyncio.Lock()
        self._beats: asyncio.Task[None] | None = None
        writer.transport.set_write_buffer_limits(0)  # what has been sent is the kernel's, so closing loses none of it

    async def authenticate(self, *, listening: bool) -> None:
        """The listener speaks first, so nothing is ever sent to what is not a prefill node."""
        ours = secrets.token_bytes(_NONCE_BYTES)
        if listening:
            await self._write([GREETING + ours])
        if await self._read(len(GREETING)) != GREETING:
            raise TransferError("it does not speak this version of the KV transfer protocol")
        theirs = await self._read(_NONCE_BYTES)
        if not listening:
            await self._write([GREETING + ours])
        nonces = ours + theirs if listening else bytes(theirs) + ours
        down, up = (_Tags(hmac.digest(self._transport_config.key, way + nonces, "sha256")) for way in (b"down", b"up"))
        self._sent, self._received = (down, up) if listening else (up, down)

    def start_heartbeat(self) -> None:
        self._beats = asyncio.create_task(self._beat())

    async def send(self, message: msgspec.Struct, rows: Sequence[KVRows] = ()) -> None:
        """Waits for as long as the other node takes to read. Only `receive` can tell whether it is still there."""
        await self._send(msgspec.msgpack.encode(message), [own.reshape(-1).data for own in rows])

    async def receive(self, kinds: object, max_payload: int = 0) -> tuple[Any, bytearray]:
        data = payload = bytearray()
        while not (data or payload):
            lengths = await self._read(_LENGTHS.size)
            await self._check(lengths)  # so a stranger cannot make a node allocate
            length, payload_length = _LENGTHS.unpack(lengths)
            if length > MAX_MESSAGE_BYTES or payload_length > max_payload:
                raise TransferError(f"it sent a frame of {length} + {payload_length} bytes, which is over the limit")
            data, payload = await self._read(length), await self._read(payload_length)
            await self._check(data, payload)
        try:
            return msgspec.msgpack.decode(data, type=kinds), payload
        except (ValueError, RecursionError) as error:
            raise TransferError(f"it sent a message that does not belong here: {error}") from None

    def close(self) -> None:
        if self._beats:
            self._beats.cancel()
        self._writer.transport.abort()

    async def _beat(self) -> None:
        with suppress(PeerDisconnectedError):
            while True:
                await asyncio.sleep(HEARTBEAT_SECONDS)
                await self._send(b"", [])

    async def _send(self, data: bytes, payload: list[memoryview]) -> None:
        async with self._sending:
            lengths = _LENGTHS.pack(len(data), sum(map(len, payload)))
            head = lengths + self._sent.next([lengths])
            await self._write([head + data, *payload, self._sent.next([data, *payload])])

    async def _check(self, *pieces: bytearray) -> None:
        if not hmac.compare_digest(await self._read(_TAG_BYTES), self._received.next(pieces)):
            raise TransferError("it sent a frame that was not made with this node's --kv-transfer-key, or was damaged")

    async def _read(self, count: int) -> bytearray:
        data = bytearray()
        while len(data) < count:
            async with with_peer_timeout(self._transport_config):
                more = await self._reader.read(min(count - len(data), SLICE_BYTES))
            if not more:
                raise PeerDisconnectedError("it closed the connection")
            data += more
        return data

    async def _write(self, pieces: Iterable[bytes | memoryview]) -> None:
        for piece in pieces:
            for start in range(0, len(piece), SLICE_BYTES):
                try:
                    self._writer.write(piece[start : start + SLICE_BYTES])
                    await self._writer.drain()
                except OSError as error:
                    raise PeerDisconnectedError(f"the connection failed: {error}") from None


@asynccontextmanager
async def with_peer_timeout(transport_config: TransportConfig) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(transport_config.timeout):
            yield
    except TimeoutError:
        raise PeerTimeoutError(
            f"it did not answer for {transport_config.timeout:g} s, the --kv-transfer-timeout"
        ) from None
    except (OSError, UnicodeError) as error:
        raise PeerDisconnectedError(f"the connection failed: {error}") from None

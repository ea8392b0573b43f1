"""The socket between the HTTP process and the step loop."""

import asyncio
import socket
from collections.abc import Callable
from typing import Any, Self

import msgspec

from engine.server.core.messages import CoreRequest, CoreResponse

_LENGTH_BYTES = 4


def frame_of(message: CoreRequest | CoreResponse) -> bytes:
    data = msgspec.msgpack.encode(message)
    return len(data).to_bytes(_LENGTH_BYTES) + data


class Channel(asyncio.Protocol):
    """MessagePack, each message after its length. Sending never waits for the other side."""

    _transport: asyncio.Transport

    def __init__(self, kinds: object, receive: Callable[[Any], None]) -> None:
        self.closed = asyncio.Event()
        self._decoder: msgspec.msgpack.Decoder[Any] = msgspec.msgpack.Decoder(kinds)
        self._receive = receive
        self._buffer = bytearray()

    async def open(self, connection: socket.socket) -> Self:
        self._transport, _ = await asyncio.get_running_loop().create_connection(lambda: self, sock=connection)
        return self

    def send(self, message: CoreRequest | CoreResponse) -> None:
        if not self._transport.is_closing():
            self._transport.write(frame_of(message))

    def close(self) -> None:
        self._transport.close()

    def data_received(self, data: bytes) -> None:
        buffer = self._buffer
        buffer += data
        while len(buffer) >= (end := _LENGTH_BYTES + int.from_bytes(buffer[:_LENGTH_BYTES])):
            frame = buffer[_LENGTH_BYTES:end]
            del buffer[:end]
            self._receive(self._decoder.decode(frame))

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed.set()

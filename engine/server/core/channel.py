"""The socket between the API server's process and the engine core's process."""

import asyncio
import socket
from collections.abc import Callable
from typing import Any, Self

import msgspec

from engine.server.core.messages import CoreRequest, CoreResponse

_LENGTH_BYTES = 4


def encode_frame(message: CoreRequest | CoreResponse) -> bytes:
    """Returns a message as MessagePack, preceded by its length."""
    data = msgspec.msgpack.encode(message)
    return len(data).to_bytes(_LENGTH_BYTES) + data


class Channel(asyncio.Protocol):
    """One end of the socket. Sending never waits for the other side, because asyncio buffers what cannot go yet."""

    _transport: asyncio.Transport

    def __init__(self, incoming_type: object, on_message: Callable[[Any], None]) -> None:
        """`incoming_type` is the union of the messages that this end can receive."""
        self.closed = asyncio.Event()
        self._decoder: msgspec.msgpack.Decoder[Any] = msgspec.msgpack.Decoder(incoming_type)
        self._on_message = on_message
        self._buffer = bytearray()

    async def open(self, connection: socket.socket) -> Self:
        self._transport, _ = await asyncio.get_running_loop().create_connection(lambda: self, sock=connection)
        return self

    def send(self, message: CoreRequest | CoreResponse) -> None:
        if not self._transport.is_closing():
            self._transport.write(encode_frame(message))

    def close(self) -> None:
        self._transport.close()

    def data_received(self, data: bytes) -> None:
        buffer = self._buffer
        buffer += data
        while len(buffer) >= _LENGTH_BYTES:
            frame_end = _LENGTH_BYTES + int.from_bytes(buffer[:_LENGTH_BYTES])
            if len(buffer) < frame_end:
                return
            payload = buffer[_LENGTH_BYTES:frame_end]
            del buffer[:frame_end]
            self._on_message(self._decoder.decode(payload))

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed.set()

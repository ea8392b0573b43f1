"""Server-sent events."""

from collections.abc import AsyncIterator

from fastapi import Response
from starlette.types import Receive, Scope, Send

MEDIA_TYPE = "text/event-stream"


def event(data: bytes) -> bytes:
    return b"data: " + data + b"\n\n"


DONE = event(b"[DONE]")


class EventStream(Response):
    """Made only once its first events are at hand, so that whatever fails before then gets a status of its own."""

    def __init__(self, first: bytes, rest: AsyncIterator[bytes]) -> None:
        self.status_code, self.media_type, self.background = 200, MEDIA_TYPE, None
        self.init_headers({"cache-control": "no-cache", "x-accel-buffering": "no"})
        self._first, self._rest = first, rest

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        await send({"type": "http.response.body", "body": self._first, "more_body": True})
        async for events in self._rest:
            await send({"type": "http.response.body", "body": events, "more_body": True})
        await send({"type": "http.response.body"})

"""Server-sent events."""

from collections.abc import AsyncIterator, Mapping

import msgspec
from fastapi import Response
from starlette.types import Receive, Scope, Send

MEDIA_TYPE = "text/event-stream"
EVENT_END = b"\n\n"


def event(data: bytes) -> bytes:
    return b"data: " + data + EVENT_END


def named_event(fields: Mapping[str, object]) -> bytes:
    """Returns an event that is named after its `type` field, as the Responses API and Anthropic's API have them."""
    return f"event: {fields['type']}\n".encode() + event(msgspec.json.encode(fields))


DONE = event(b"[DONE]")


class EventStream(Response):
    """A streamed response.

    A route creates it only once its first events are ready. So a failure before then gets its own HTTP status, and a
    router can still move the request to another server.
    """

    def __init__(self, first_events: bytes, later_events: AsyncIterator[bytes]) -> None:
        self.status_code = 200
        self.media_type = MEDIA_TYPE
        self.background = None
        self.init_headers({"cache-control": "no-cache", "x-accel-buffering": "no"})
        self._first_events = first_events
        self._later_events = later_events

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        await send({"type": "http.response.body", "body": self._first_events, "more_body": True})
        async for events in self._later_events:
            await send({"type": "http.response.body", "body": events, "more_body": True})
        await send({"type": "http.response.body"})

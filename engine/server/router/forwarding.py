"""Passes a request to a replica, and to the next for as long as the client has been sent nothing."""

from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack

import aiohttp
from fastapi import Request, Response
from prometheus_client import CollectorRegistry, Counter
from yarl import URL

from engine.server.errors import ApiError
from engine.server.events import MEDIA_TYPE, EventStream
from engine.server.gate import Exchange
from engine.server.router.health import Health
from engine.server.router.pool import Pool, Replica

_BUSY_OR_BROKEN = (429, 500, 502, 503)
_LOST = (aiohttp.ClientError, TimeoutError)


class Forwarder:
    def __init__(self, session: aiohttp.ClientSession, health: Health, registry: CollectorRegistry) -> None:
        self._session, self._health = session, health
        self._sent = Counter("engine_router_requests", "Requests sent to a replica", ["replica"], registry=registry)
        self._retries = Counter("engine_router_retries", "Those that another had been sent first", registry=registry)

    async def forward(self, request: Request, pool: Pool, keys: Sequence[int]) -> Response:
        exchange, tried, refusal = Exchange.of(request), list[Replica](), None
        while replica := pool.choose(keys, tried):
            self._sent.labels(replica.url).inc()
            self._retries.inc(bool(tried))
            tried.append(replica)
            exchange.note = f" replica={replica.url} attempts={len(tried)}"
            async with AsyncExitStack() as attempt:
                attempt.enter_context(pool.using(replica, keys))
                try:
                    async with self._health.waiting_for(replica):
                        response = await self._ask(replica, request, attempt)
                except _LOST as error:
                    if isinstance(error, aiohttp.ClientConnectorError):
                        self._health.mark(replica, str(error))
                    continue
                if response.status_code not in _BUSY_OR_BROKEN:
                    await exchange.exits.enter_async_context(attempt.pop_all())
                    return response
                refusal = response
        if refusal:
            return refusal
        raise ApiError(503, "no replica could answer" if tried else "no replica is healthy", code="no_replica")

    async def _ask(self, replica: Replica, request: Request, attempt: AsyncExitStack) -> Response:
        exchange = Exchange.of(request)
        headers = {"content-type": "application/json", "x-request-id": exchange.id, "accept-encoding": "identity"}
        if (key := exchange.headers.get("authorization", "")) and key.isascii() and key.isprintable():
            headers["authorization"] = key
        url = URL(replica.url).joinpath(request.scope["path"].removeprefix("/"))
        asking = self._session.request(request.method, url, data=exchange.body, headers=headers, allow_redirects=False)
        answer = await attempt.enter_async_context(asking)
        if answer.status != 200 or answer.content_type != MEDIA_TYPE:
            names = "content-type", "retry-after", "www-authenticate"
            kept = {name: answer.headers[name] for name in names if name in answer.headers}
            return Response(await answer.read(), answer.status, kept)
        events = _WholeEvents(answer.content)
        return EventStream(await events.read(), self._rest(replica, events))

    async def _rest(self, replica: Replica, events: "_WholeEvents") -> AsyncIterator[bytes]:
        while not events.done:
            try:
                async with self._health.waiting_for(replica):
                    more = await events.read()
            except _LOST:
                raise ApiError(502, "the replica was lost in the middle of the stream", code="replica_lost") from None
            yield more


class _WholeEvents:
    """Half an event is held back, so that an error can follow whatever has been passed on."""

    def __init__(self, content: aiohttp.StreamReader) -> None:
        self.done = False
        self._content = content
        self._held = bytearray()

    async def read(self) -> bytes:
        while data := await self._content.readany():
            searched = max(len(self._held) - 1, 0)
            self._held += data
            if (end := self._held.rfind(b"\n\n", searched)) >= 0:
                events = bytes(self._held[: end + 2])
                del self._held[: end + 2]
                return events
        self.done = True
        return bytes(self._held)

"""Passes a request to a replica, and to the next for as long as the client has been sent nothing."""

from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, nullcontext

import aiohttp
from fastapi import Request, Response
from prometheus_client import CollectorRegistry, Counter
from yarl import URL

from engine.server.disaggregation.tickets import TICKET_HEADER
from engine.server.http.errors import PREFILL_FAILED_HEADER, ApiError
from engine.server.http.middleware import RequestContext, log
from engine.server.http.sse import MEDIA_TYPE, EventStream
from engine.server.router.attempts import Attempt, Attempts
from engine.server.router.health import Health
from engine.server.router.pool import Pool, Replica

_BUSY_OR_BROKEN = (429, 500, 502, 503)
_LOST = (aiohttp.ClientError, TimeoutError)


class Forwarder:
    def __init__(self, session: aiohttp.ClientSession, health: Health, registry: CollectorRegistry) -> None:
        self._session, self._health = session, health
        self._sent = Counter("engine_router_requests", "Requests sent to a replica", ["replica"], registry=registry)
        self._retries = Counter("engine_router_retries", "Those that another had been sent first", registry=registry)

    async def forward(self, request: Request, pool: Pool, keys: Sequence[int], sources: Pool | None = None) -> Response:
        context, attempts, refusal = RequestContext.of(request), Attempts(pool, sources, keys), None
        for attempt in attempts:
            replica, source, _ = attempt
            self._count(context, attempt, attempts.count)
            async with AsyncExitStack() as exits:
                exits.enter_context(pool.using(replica, keys))
                try:
                    with sources.using(source, keys) if sources and source else nullcontext():
                        async with self._health.waiting_for(replica):
                            response = await self._ask(attempt, request, exits)
                except _LOST as error:
                    if isinstance(error, aiohttp.ClientConnectorError):
                        self._health.mark(replica, str(error))
                    attempts.replica_failed(attempt)
                    continue
                status = response.status_code
                if source and PREFILL_FAILED_HEADER in response.headers:
                    del response.headers[PREFILL_FAILED_HEADER]
                    log.info("%s %s failed for %s: %.600r", context.id, source.url, replica.url, bytes(response.body))
                    (attempts.transfer_failed if status == 502 else attempts.source_refused)(attempt)
                elif status in _BUSY_OR_BROKEN:
                    attempts.replica_failed(attempt)
                else:
                    if status == 200:
                        attempts.succeeded(attempt)
                    await context.exits.enter_async_context(exits.pop_all())
                    return response
                if not refusal or status != 400:  # a client gives up at a 400, though a busy node might serve it later
                    refusal = response
        if refusal:
            return refusal
        if not attempts.count:
            for needed in filter(None, (pool, sources)):
                needed.check_health()
        raise ApiError(503, f"no {pool.kind} could answer", code="no_replica")

    def _count(self, context: RequestContext, attempt: Attempt, number: int) -> None:
        replica, source, _ = attempt
        for node in filter(None, (replica, source)):
            self._sent.labels(node.url).inc()
        self._retries.inc(number > 1)
        context.note = f" replica={replica.url}{f' prefill={source.url}' if source else ''} attempts={number}"

    async def _ask(self, attempt: Attempt, request: Request, exits: AsyncExitStack) -> Response:
        context, (replica, _, ticket) = RequestContext.of(request), attempt
        headers = {"content-type": "application/json", "x-request-id": context.id, "accept-encoding": "identity"}
        if (key := context.headers.get("authorization", "")) and key.isascii() and key.isprintable():
            headers["authorization"] = key
        if ticket:
            headers[TICKET_HEADER] = ticket
        url = URL(replica.url).joinpath(request.scope["path"].removeprefix("/"))
        asking = self._session.request(request.method, url, data=context.body, headers=headers, allow_redirects=False)
        answer = await exits.enter_async_context(asking)
        if answer.status != 200 or answer.content_type != MEDIA_TYPE:
            names = "content-type", "retry-after", "www-authenticate", PREFILL_FAILED_HEADER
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

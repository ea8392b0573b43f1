"""Forwards a request to a replica, and retries it on another for as long as the client has been sent nothing."""

from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, ExitStack

import aiohttp
from fastapi import Request, Response
from prometheus_client import CollectorRegistry, Counter
from yarl import URL

from engine.server.disaggregation.tickets import TICKET_HEADER
from engine.server.http.errors import PREFILL_FAILED_HEADER, ApiError
from engine.server.http.middleware import RequestContext, log
from engine.server.http.sse import EVENT_END, MEDIA_TYPE, EventStream
from engine.server.router.attempts import Attempt, Attempts
from engine.server.router.health import HealthChecker
from engine.server.router.pool import Pool, Replica

_RETRYABLE_STATUSES = (429, 500, 502, 503)
_CONNECTION_ERRORS = (aiohttp.ClientError, TimeoutError)
_FORWARDED_RESPONSE_HEADERS = ("content-type", "retry-after", "www-authenticate", PREFILL_FAILED_HEADER)
_KEY_HEADERS = ("authorization", "x-api-key")


class Forwarder:
    def __init__(
        self, session: aiohttp.ClientSession, health_checker: HealthChecker, registry: CollectorRegistry
    ) -> None:
        self._session = session
        self._health_checker = health_checker
        self._requests = Counter("engine_router_requests", "Requests sent to a replica", ["replica"], registry=registry)
        self._retries = Counter("engine_router_retries", "Requests sent again after a failure", registry=registry)

    async def forward(
        self,
        request: Request,
        pool: Pool,
        prefill_pool: Pool | None,
        keys: Sequence[int],
        response_store: str | None = None,
    ) -> Response:
        """Returns the first response that is not worth retrying. `keys` are the prefix keys of the request's prompt.

        A request that needs a `response_store` goes to the replica that has it. If none has, any replica says so.
        """
        context = RequestContext.of(request)
        attempts = Attempts(pool, prefill_pool, keys, only=pool.owner_of(response_store))
        error_response = None
        for attempt in attempts:
            self._count_attempt(context, attempt, attempts.count)
            async with AsyncExitStack() as attempt_stack:
                attempt_stack.enter_context(pool.track_request(attempt.replica, keys))
                with ExitStack() as prefill_stack:  # the prefill node's work is over once the response begins
                    if prefill_pool and attempt.prefill_node:
                        prefill_stack.enter_context(prefill_pool.track_request(attempt.prefill_node, keys))
                    response = await self._try_to_send(attempt, request, attempt_stack)
                if response is None:
                    attempts.replica_failed(attempt)
                    continue
                should_retry = _record_outcome(attempts, attempt, response, context.id)
                if not should_retry:
                    # The connection stays open, and counts as the replica's load, until the client has the response.
                    await context.exit_stack.enter_async_context(attempt_stack.pop_all())
                    return response
                # A client gives up at a 400, though a busy node might serve it later. So any other error is preferred.
                if error_response is None or response.status_code != 400:
                    error_response = response

        if error_response:
            return error_response
        if not attempts.count:
            pool.require_healthy_replica()
            if prefill_pool:
                prefill_pool.require_healthy_replica()
        raise ApiError(503, f"no {pool.member_name} could answer; the router's log has the causes", code="no_replica")

    def _count_attempt(self, context: RequestContext, attempt: Attempt, attempt_number: int) -> None:
        self._requests.labels(attempt.replica.url).inc()
        context.log_fields = f" replica={attempt.replica.url}"
        if attempt.prefill_node:
            self._requests.labels(attempt.prefill_node.url).inc()
            context.log_fields += f" prefill={attempt.prefill_node.url}"
        context.log_fields += f" attempts={attempt_number}"
        if attempt_number > 1:
            self._retries.inc()

    async def _try_to_send(self, attempt: Attempt, request: Request, exit_stack: AsyncExitStack) -> Response | None:
        """Returns the replica's response, or None if the connection fails or the replica stops answering probes."""
        try:
            async with self._health_checker.cancel_if_silent(attempt.replica):
                return await self._send(attempt, request, exit_stack)
        except _CONNECTION_ERRORS as error:
            if isinstance(error, aiohttp.ClientConnectorError):
                self._health_checker.set_health(attempt.replica, str(error))
            return None

    async def _send(self, attempt: Attempt, request: Request, exit_stack: AsyncExitStack) -> Response:
        """Returns the replica's whole response, or its stream once the first events have come."""
        context = RequestContext.of(request)
        headers = {"content-type": "application/json", "x-request-id": context.id, "accept-encoding": "identity"}
        for name in _KEY_HEADERS:
            key = context.headers.get(name, "")
            if key and key.isascii() and key.isprintable():
                headers[name] = key
        if attempt.ticket:
            headers[TICKET_HEADER] = attempt.ticket
        url = URL(attempt.replica.url).joinpath(request.scope["path"].removeprefix("/"))
        upstream = await exit_stack.enter_async_context(
            self._session.request(request.method, url, data=context.body, headers=headers, allow_redirects=False)
        )

        if upstream.status == 200 and upstream.content_type == MEDIA_TYPE:
            reader = _EventReader(upstream.content)
            first_events = await reader.read()
            return EventStream(first_events, self._later_events(attempt.replica, reader))
        kept_headers = {
            name: upstream.headers[name] for name in _FORWARDED_RESPONSE_HEADERS if name in upstream.headers
        }
        return Response(await upstream.read(), upstream.status, kept_headers)

    async def _later_events(self, replica: Replica, reader: "_EventReader") -> AsyncIterator[bytes]:
        while not reader.has_ended:
            try:
                async with self._health_checker.cancel_if_silent(replica):
                    events = await reader.read()
            except _CONNECTION_ERRORS:
                raise ApiError(502, "the replica was lost in the middle of the stream", code="replica_lost") from None
            yield events


def _record_outcome(attempts: Attempts, attempt: Attempt, response: Response, request_id: str) -> bool:
    """Tells `attempts` what a response shows about the nodes, and returns whether to try the request elsewhere."""
    if attempt.prefill_node and PREFILL_FAILED_HEADER in response.headers:
        del response.headers[PREFILL_FAILED_HEADER]
        prefill_url = attempt.prefill_node.url
        log.info("%s %s failed for %s: %.600r", request_id, prefill_url, attempt.replica.url, bytes(response.body))
        if response.status_code == 502:
            attempts.transfer_failed(attempt)
        else:
            attempts.prefill_node_refused(attempt)
        return True
    if response.status_code in _RETRYABLE_STATUSES:
        attempts.replica_failed(attempt)
        return True
    if response.status_code == 200:
        attempts.succeeded(attempt)
    return False


class _EventReader:
    """Reads whole server-sent events. Half an event is held back, so an error event can follow whatever was sent."""

    def __init__(self, content: aiohttp.StreamReader) -> None:
        self.has_ended = False
        self._content = content
        self._buffer = bytearray()

    async def read(self) -> bytes:
        """Returns one or more whole events. At the end of the stream, it returns whatever is left."""
        while True:
            data = await self._content.readany()
            if not data:
                self.has_ended = True
                return bytes(self._buffer)
            search_from = max(len(self._buffer) - 1, 0)  # an event's end may lie across two reads
            self._buffer += data
            last_event_end = self._buffer.rfind(EVENT_END, search_from)
            if last_event_end >= 0:
                length = last_event_end + len(EVENT_END)
                events = bytes(self._buffer[:length])
                del self._buffer[:length]
                return events

"""The ASGI middleware that every request passes through.

It gives the request an id, checks the API key, enforces the size and time limits, notices a client that disconnects,
turns exceptions into error responses, and writes the access log.
"""

import asyncio
import hmac
import logging
import re
import secrets
import time
from contextlib import AsyncExitStack, suppress
from functools import partial

from fastapi import Request, Response
from prometheus_client import CollectorRegistry, Counter
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from engine.config import EngineError
from engine.server.http.error_shapes import error_body, error_events, is_anthropic_path
from engine.server.http.errors import ApiError
from engine.server.http.sse import EVENT_END
from engine.server.settings import HttpSettings

# This is nginx's status for a client that has disconnected. It is logged and counted, but never sent.
_CLIENT_DISCONNECTED = 499
# An error has this long to reach a client, which may have stopped reading.
_ERROR_SEND_SECONDS = 2
# Text from a client is put into a header or the log only if it matches this.
_SAFE_IDENTIFIER = re.compile(r"[\w.:=-]{1,128}", re.ASCII)
_UNLOGGED_PATHS = ("/health", "/metrics")

log = logging.getLogger("engine.server")


class RequestContext:
    """The state of one request and its response."""

    def __init__(self, scope: Scope, send: Send, timeout_seconds: float) -> None:
        self.headers = Headers(scope=scope)
        self.id = self.headers.get("x-request-id", "")
        if not _SAFE_IDENTIFIER.fullmatch(self.id):
            self.id = secrets.token_hex(16)
        self.arrival_time = time.perf_counter()
        self.body = b""
        self.log_fields = ""  # a route may put text here for the request's line in the access log
        # Whatever a route enters into this stack is exited once the response has ended, however it ends.
        self.exit_stack = AsyncExitStack()
        self.response_status: int | None = None  # None until the response has begun
        self.response_is_complete = False
        self.num_sent_events = 0  # of a stream
        self._id_headers = [(b"x-request-id", self.id.encode())]
        if is_anthropic_path(scope["path"]):
            self._id_headers.append((b"request-id", self.id.encode()))
        # When the deadline expires, the route is cancelled and the client is sent `deadline_error`.
        self.deadline = asyncio.timeout(timeout_seconds)
        message = f"the request took over {timeout_seconds:g} s, the --request-timeout"
        self.deadline_error = ApiError(504, message, code="timeout")
        self._send = send

    @staticmethod
    def of(request: Request) -> "RequestContext":
        context: RequestContext = request.scope["request_context"]
        return context

    def interrupt(self, error: ApiError) -> None:
        """Cancels the route by expiring its deadline now, and makes `error` the request's outcome."""
        if not self.response_is_complete and not self.deadline.expired():
            self.deadline_error = error
            self.deadline.reschedule(0)

    async def send(self, message: Message) -> None:
        """Passes an ASGI message on, adding the request's id to the headers and noting how far the response is."""
        if message["type"] == "http.response.start":
            self.response_status = message["status"]
            message["headers"] = [*message["headers"], *self._id_headers]
        elif message.get("more_body"):
            self.num_sent_events += message["body"].count(EVENT_END)
        await self._send(message)
        self.response_is_complete = message["type"] == "http.response.body" and not message.get("more_body")


class RequestMiddleware:
    def __init__(self, settings: HttpSettings, registry: CollectorRegistry) -> None:
        self._settings = settings
        self._open_requests: set[RequestContext] = set()
        self._request_counter = Counter(
            "engine_http_requests", "HTTP requests, by route and status", ["path", "status"], registry=registry
        )

    @property
    def num_open_requests(self) -> int:
        return len(self._open_requests)

    def wrap(self, app: ASGIApp) -> ASGIApp:
        return partial(self._handle, app)

    def interrupt_all(self, error: ApiError) -> None:
        for context in self._open_requests:
            context.interrupt(error)

    async def _handle(self, app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
        context = RequestContext(scope, send, self._settings.request_timeout)
        # uvicorn keeps its scope until the keep-alive timeout, even if the client has left. The context goes into a
        # copy, so that it is freed when the request ends.
        scope = {**scope, "request_context": context}

        error = await self._run_catching_errors(app, scope, receive, context)
        if error and error.status != _CLIENT_DISCONNECTED and not context.response_is_complete:
            with suppress(TimeoutError):
                async with asyncio.timeout(_ERROR_SEND_SECONDS):
                    await _send_error(error, scope, receive, context)

        status = error.status if error else context.response_status
        route_path = scope["route"].path if "route" in scope else "other"
        self._request_counter.labels(route_path, status).inc()
        if self._settings.access_log and scope["path"] not in _UNLOGGED_PATHS:
            _log_access(scope, context, status, error)

    async def _run_catching_errors(
        self, app: ASGIApp, scope: Scope, receive: Receive, context: RequestContext
    ) -> ApiError | None:
        try:
            async with context.exit_stack, context.deadline:
                self._open_requests.add(context)
                try:
                    await self._run(app, scope, receive, context)
                finally:
                    self._open_requests.remove(context)
        except ApiError as error:
            return error
        except EngineError as error:
            return ApiError.from_engine_error(error)
        except Exception:
            if context.deadline.expired():
                return context.deadline_error
            log.exception("%s failed", context.id)
            return ApiError(500, f"the server failed on this request; its log has the cause, under {context.id}")
        return None

    async def _run(self, app: ASGIApp, scope: Scope, receive: Receive, context: RequestContext) -> None:
        if scope["path"] != "/health":
            self._check_api_key(context.headers)
        context.body = await self._read_body(context.headers, receive)
        if self._settings.enable_log_requests and context.body:
            log.info("%s %r", context.id, context.body.decode(errors="replace"))
        disconnect_watcher = asyncio.create_task(_interrupt_on_disconnect(receive, context))
        try:
            await app(scope, receive, context.send)
        finally:
            disconnect_watcher.cancel()

    def _check_api_key(self, headers: Headers) -> None:
        api_key = self._settings.api_key
        if api_key is None:
            return
        scheme, _, given_key = headers.get("authorization", "").partition(" ")
        given_keys = [given_key if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
        if not any(hmac.compare_digest(key.strip().encode("latin-1"), api_key.encode()) for key in given_keys):
            message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY` or as `X-Api-Key: KEY`"
            raise ApiError(401, message, code="invalid_api_key")

    async def _read_body(self, headers: Headers, receive: Receive) -> bytes:
        """Returns the whole body. A body that is declared too large is refused before any of it is read."""
        self._check_body_size(int(headers.get("content-length", 0)))
        body = bytearray()
        while True:
            message = await receive()
            if message["type"] == "http.disconnect":
                raise _client_disconnected_error()
            body += message["body"]
            self._check_body_size(len(body))
            if not message["more_body"]:
                return bytes(body)

    def _check_body_size(self, size: int) -> None:
        limit = self._settings.max_body_bytes
        if size > limit:
            message = f"the body is larger than {limit} bytes; send less, or raise the server's --max-body-bytes"
            raise ApiError(413, message, code="request_too_large")


def _client_disconnected_error() -> ApiError:
    return ApiError(_CLIENT_DISCONNECTED, "the client has disconnected")


async def _interrupt_on_disconnect(receive: Receive, context: RequestContext) -> None:
    message = await receive()
    while message["type"] != "http.disconnect":
        message = await receive()
    context.interrupt(_client_disconnected_error())


async def _send_error(error: ApiError, scope: Scope, receive: Receive, context: RequestContext) -> None:
    if context.response_status is None:
        response = Response(
            error_body(error, scope["path"], context.id), error.status, error.headers, "application/json"
        )
        await response(scope, receive, context.send)
    else:  # only a stream sends its status before it is complete
        events = error_events(error, scope["path"], context.id, context.num_sent_events)
        await context.send({"type": "http.response.body", "body": events})


def _log_access(scope: Scope, context: RequestContext, status: int | None, error: ApiError | None) -> None:
    """Writes a request's line. An error's message stays out of it, since that may quote a prompt."""
    # For a proxy on this host, uvicorn takes the client's address from X-Forwarded-For, which may hold anything.
    client = "-"
    if scope["client"] and _SAFE_IDENTIFIER.fullmatch(scope["client"][0]):
        client = scope["client"][0]
    fields = context.log_fields
    if error and error.code:
        fields += f" error={error.code}"
    if error and error.param:
        fields += f" param={error.param!r:.80}"
    seconds = time.perf_counter() - context.arrival_time
    log.info("%s %s %s %.200r %s %.3fs%s", client, context.id, scope["method"], scope["path"], status, seconds, fields)

"""What every request passes: its id, the key, the size and time limits, the watch for a disconnect, and the log."""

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
from engine.server.http.errors import ApiError
from engine.server.http.sse import DONE, event
from engine.server.settings import HttpSettings

_GONE = 499  # nginx's status for a client that left; it is logged and counted, never sent
_LAST_WORD_SECONDS = 2  # for an error to reach a client that may have stopped reading
_ID = re.compile(r"[\w.:=-]{1,128}", re.ASCII)
_PROBES = ("/health", "/metrics")

log = logging.getLogger("engine.server")


class RequestContext:
    """One request and its response. Whatever a handler enters into `exits` is left however the exchange ends."""

    def __init__(self, scope: Scope, send: Send, seconds: float) -> None:
        self.headers = Headers(scope=scope)
        given = self.headers.get("x-request-id", "")
        self.id = given if _ID.fullmatch(given) else secrets.token_hex(16)
        self.arrival = time.perf_counter()
        self.body = b""
        self.note = ""  # for the log
        self.exits = AsyncExitStack()
        self.status: int | None = None
        self.complete = False
        self.deadline = asyncio.timeout(seconds)
        self.interruption = ApiError(504, f"the request took over {seconds:g} s, the --request-timeout", code="timeout")
        self._send = send

    @staticmethod
    def of(request: Request) -> "RequestContext":
        context: RequestContext = request.scope["request_context"]
        return context

    def interrupt(self, error: ApiError) -> None:
        if not self.complete and not self.deadline.expired():
            self.interruption = error
            self.deadline.reschedule(0)

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.status = message["status"]
            message["headers"] = [*message["headers"], (b"x-request-id", self.id.encode())]
        await self._send(message)
        self.complete = message["type"] == "http.response.body" and not message.get("more_body")


class RequestMiddleware:
    def __init__(self, settings: HttpSettings, registry: CollectorRegistry) -> None:
        self._settings = settings
        self._open: set[RequestContext] = set()
        self._ended = Counter("engine_http_requests", "By route and status", ["path", "status"], registry=registry)

    @property
    def open(self) -> int:
        return len(self._open)

    def around(self, app: ASGIApp) -> ASGIApp:
        return partial(self._handle, app)

    def interrupt_all(self, error: ApiError) -> None:
        for context in self._open:
            context.interrupt(error)

    async def _handle(self, app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
        """uvicorn keeps a scope until the keep-alive timeout, even if the client has left. So the app gets a copy."""
        context = RequestContext(scope, send, self._settings.request_timeout)
        scope = {**scope, "request_context": context}
        error = await self._attempt(app, scope, receive, context)
        if error and error.status != _GONE and not context.complete:
            with suppress(TimeoutError):
                async with asyncio.timeout(_LAST_WORD_SECONDS):
                    await _tell(error, scope, receive, context)
        status = error.status if error else context.status
        self._ended.labels(scope["route"].path if "route" in scope else "other", status).inc()
        if self._settings.access_log and scope["path"] not in _PROBES:
            facts = _client(scope), context.id, scope["method"], scope["path"], status
            log.info(
                "%s %s %s %.200r %s %.3fs%s", *facts, time.perf_counter() - context.arrival, _notes(context, error)
            )

    async def _attempt(self, app: ASGIApp, scope: Scope, receive: Receive, context: RequestContext) -> ApiError | None:
        try:
            async with context.exits, context.deadline:
                self._open.add(context)
                try:
                    await self._run(app, scope, receive, context)
                finally:
                    self._open.remove(context)
        except ApiError as error:
            return error
        except EngineError as error:
            return ApiError.of(error)
        except Exception:
            if context.deadline.expired():
                return context.interruption
            log.exception("%s failed", context.id)
            return ApiError(500, f"the server failed on this request; its log has the cause, under {context.id}")
        return None

    async def _run(self, app: ASGIApp, scope: Scope, receive: Receive, context: RequestContext) -> None:
        if scope["path"] != "/health":
            self._check_key(context.headers)
        context.body = await self._read_body(context.headers, receive)
        if self._settings.enable_log_requests and context.body:
            log.info("%s %r", context.id, context.body.decode(errors="replace"))
        watch = asyncio.create_task(_watch(receive, context))
        try:
            await app(scope, receive, context.send)
        finally:
            watch.cancel()

    def _check_key(self, headers: Headers) -> None:
        if (key := self._settings.api_key) is None:
            return
        scheme, _, given = headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not hmac.compare_digest(given.strip().encode("latin-1"), key.encode()):
            message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY`"
            raise ApiError(401, message, code="invalid_api_key")

    async def _read_body(self, headers: Headers, receive: Receive) -> bytes:
        limit, body, more = self._settings.max_body_bytes, bytearray(), True
        while max(int(headers.get("content-length", 0)), len(body)) <= limit:
            if not more:
                return bytes(body)
            message = await receive()
            if message["type"] == "http.disconnect":
                raise ApiError(_GONE, "the client left")
            body += message["body"]
            more = message["more_body"]
        raise ApiError(413, f"the body is over {limit} bytes, the --max-body-bytes", code="request_too_large")


def _client(scope: Scope) -> str:
    """From a proxy on this host, uvicorn takes it out of X-Forwarded-For, which may hold anything."""
    address: str = scope["client"][0] if scope["client"] else ""
    return address if _ID.fullmatch(address) else "-"


def _notes(context: RequestContext, error: ApiError | None) -> str:
    """An error's message stays out of the log, since it may quote a prompt."""
    code = f" error={error.code}" if error and error.code else ""
    param = f" param={error.param!r:.80}" if error and error.param else ""
    return context.note + code + param


async def _watch(receive: Receive, context: RequestContext) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    context.interrupt(ApiError(_GONE, "the client left"))


async def _tell(error: ApiError, scope: Scope, receive: Receive, context: RequestContext) -> None:
    if context.status is None:
        await Response(error.body, error.status, error.headers, "application/json")(scope, receive, context.send)
    else:  # only a stream sends its status before it is complete
        await context.send({"type": "http.response.body", "body": event(error.body) + DONE})

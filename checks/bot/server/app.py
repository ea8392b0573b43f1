"""The HTTP routes of the webhook server. An event is only queued here, so that GitHub gets its response at once."""

import hmac
import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from http import HTTPStatus
from typing import Any
from urllib.parse import parse_qs

from fastapi import FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, Counter, generate_latest

from checks.bot.events import event_target
from checks.bot.server.workers import Workers

_MAX_EVENT_BYTES = 25 * 1024 * 1024  # GitHub sends nothing larger


def create_app(workers: Workers, webhook_secret: bytes) -> FastAPI:
    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        workers.start()
        yield
        workers.stop()

    app = FastAPI(lifespan=lifespan, openapi_url=None)
    registry = workers.metrics.registry
    deliveries = Counter("checks_events", "Webhook deliveries, by result", ["result"], registry=registry)

    def respond(status: HTTPStatus, result: str) -> Response:
        deliveries.labels(result).inc()
        return JSONResponse({"result": result}, status.value)

    def queue_event(body: bytes) -> Response:
        try:
            event = _parse_event(body)
        except (ValueError, KeyError, RecursionError):
            return respond(HTTPStatus.BAD_REQUEST, "not JSON")
        repository = _repository_name(event)
        target = event_target(event)
        if repository and target and workers.schedule(repository, target):
            return respond(HTTPStatus.ACCEPTED, "queued")
        return respond(HTTPStatus.OK, "ignored")

    @app.post("/")
    @app.post("/webhook")
    async def webhook(request: Request) -> Response:
        signature = request.headers.get("x-hub-signature-256")
        if not signature:
            return respond(HTTPStatus.UNAUTHORIZED, "bad signature")
        body = await _read_body(request)
        if body is None:
            return respond(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, "too large")
        expected_signature = "sha256=" + hmac.digest(webhook_secret, body, "sha256").hex()
        if not hmac.compare_digest(signature.encode(), expected_signature.encode()):
            return respond(HTTPStatus.UNAUTHORIZED, "bad signature")
        return await run_in_threadpool(queue_event, body)  # parsing a large event would block other requests

    @app.get("/health")
    async def health() -> Response:
        status = HTTPStatus.OK if workers.healthy else HTTPStatus.SERVICE_UNAVAILABLE
        return JSONResponse({"healthy": workers.healthy}, status.value)

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    return app


async def _read_body(request: Request) -> bytes | None:
    """Return the request's body, or None as soon as it turns out to be too large."""
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > _MAX_EVENT_BYTES:
            return None
    return bytes(body)


def _parse_event(body: bytes) -> Any:
    """By default, GitHub sends the JSON as the field `payload` of a form. A webhook can be set to send it directly."""
    if body.startswith(b"payload="):
        return json.loads(parse_qs(body.decode())["payload"][0])
    return json.loads(body)


def _repository_name(event: Any) -> str | None:
    match event:
        case {"repository": {"full_name": str(name)}}:
            return name
    return None

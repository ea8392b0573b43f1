"""The webhook server's routes. An event is only noted here, so that GitHub has its answer at once."""

import hmac
import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from urllib.parse import parse_qs

from fastapi import FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, Counter, generate_latest

from checks.bot.events import event_target
from checks.bot.server.workers import Workers

MAX_EVENT_BYTES = 25 << 20  # GitHub sends nothing larger


def create_app(workers: Workers, secret: bytes) -> FastAPI:
    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        workers.start()
        yield
        workers.stop()

    app = FastAPI(lifespan=lifespan, openapi_url=None)
    events = Counter("checks_events", "Deliveries, by result", ["result"], registry=workers.registry)

    def answer(status: int, result: str) -> Response:
        events.labels(result).inc()
        return JSONResponse({"result": result}, status)

    def note(body: bytes) -> Response:
        try:
            form = body.startswith(b"payload=")  # a webhook's default content type
            event = json.loads(parse_qs(body.decode())["payload"][0] if form else body)
        except (ValueError, KeyError, RecursionError):
            return answer(400, "not JSON")
        match event:
            case {"repository": {"full_name": str(name)}} if (target := event_target(event)) and workers.wake(
                name, target
            ):
                return answer(202, "queued")
        return answer(200, "ignored")

    @app.post("/")
    @app.post("/webhook")
    async def webhook(request: Request) -> Response:
        if not (signature := request.headers.get("x-hub-signature-256")):
            return answer(401, "bad signature")
        body = bytearray()
        async for chunk in request.stream():
            body += chunk
            if len(body) > MAX_EVENT_BYTES:
                return answer(413, "too large")
        if not hmac.compare_digest(signature.encode(), b"sha256=" + hmac.digest(secret, body, "sha256").hex().encode()):
            return answer(401, "bad signature")
        return await run_in_threadpool(note, bytes(body))

    @app.get("/health")
    async def health() -> Response:
        return JSONResponse({"healthy": workers.healthy}, 200 if workers.healthy else 503)

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(workers.registry), media_type=CONTENT_TYPE_LATEST)

    return app

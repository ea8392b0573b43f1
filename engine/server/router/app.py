"""A router's routes, and its life."""

import asyncio
from collections.abc import Sequence

import aiohttp
from fastapi import Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CollectorRegistry, Gauge

from engine.server.http.app import HttpServer
from engine.server.http.errors import ApiError
from engine.server.http.middleware import RequestContext
from engine.server.protocols.openai.openapi import describe
from engine.server.router.affinity import prefix_keys
from engine.server.router.forwarding import Forwarder
from engine.server.router.health import Health
from engine.server.router.pool import Pool, Replica
from engine.server.settings import HttpSettings

_CONNECT_SECONDS = 5


async def route(pool: Pool, sources: Pool | None, settings: HttpSettings, health_interval: float) -> None:
    """`pool` answers the requests. If it is of decode nodes, `sources` are the prefill nodes."""
    host, replicas = HttpServer(settings), pool.replicas + (sources.replicas if sources else [])
    session = aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS),
        cookie_jar=aiohttp.DummyCookieJar(),
    )
    health = Health(session, health_interval)
    _add_routes(host, pool, sources, Forwarder(session, health, host.registry))
    _add_gauges(host.registry, replicas)
    async with session, asyncio.TaskGroup() as tasks:
        watchers = [tasks.create_task(health.watch(replica)) for replica in replicas]
        await host.serve()
        for watcher in watchers:
            watcher.cancel()


def _add_routes(host: HttpServer, pool: Pool, sources: Pool | None, forwarder: Forwarder) -> None:
    @host.app.head("/health", include_in_schema=False)
    @host.app.get("/health")
    async def health() -> Response:
        replicas: list[Replica] = []
        for needed in filter(None, (pool, sources)):
            needed.check_health()
            replicas += needed.replicas
        healthy = sum(replica.healthy for replica in replicas)
        return JSONResponse({"status": "ok", "healthy": healthy, "replicas": len(replicas)})

    @host.app.post("/v1/chat/completions")
    @host.app.post("/v1/completions")
    async def generate(request: Request) -> Response:
        return await forwarder.forward(request, pool, prefix_keys(RequestContext.of(request).body), sources)

    @host.app.get("/v1/models")
    @host.app.get("/v1/models/{name:path}")
    @host.app.post("/tokenize")
    @host.app.post("/detokenize")
    async def ask_any(request: Request) -> Response:
        if ".." in request.scope["path"].split("/"):
            raise ApiError(404, "no model has such a name", param="model", code="model_not_found")
        return await forwarder.forward(request, pool, ())

    describe(host.app)


def _add_gauges(registry: CollectorRegistry, replicas: Sequence[Replica]) -> None:
    up = Gauge("engine_router_replica_up", "Whether a replica is healthy", ["replica"], registry=registry)
    load = Gauge("engine_router_open_requests", "Requests that a replica is answering", ["replica"], registry=registry)

    def add(replica: Replica) -> None:
        up.labels(replica.url).set_function(lambda: replica.healthy)
        load.labels(replica.url).set_function(lambda: replica.load)

    for replica in replicas:
        add(replica)

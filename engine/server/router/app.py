"""The router's routes and metrics, and the function that runs it."""

import asyncio
from collections.abc import Sequence

import aiohttp
from fastapi import FastAPI, Request, Response
from prometheus_client import CollectorRegistry, Gauge

from engine.server.http.app import HttpServer, json_response
from engine.server.http.errors import ApiError
from engine.server.http.middleware import RequestContext
from engine.server.protocols.openapi import add_request_bodies_to_openapi
from engine.server.protocols.responses.ids import store_id_needed_by, store_id_of
from engine.server.protocols.responses.routes import refuse_replay
from engine.server.protocols.responses.store import not_stored_message
from engine.server.router.affinity import body_fields, prefix_keys
from engine.server.router.forwarding import Forwarder
from engine.server.router.health import HealthChecker
from engine.server.router.pool import Pool, Replica
from engine.server.settings import HttpSettings

_CONNECT_SECONDS = 5


async def route(pool: Pool, prefill_pool: Pool | None, settings: HttpSettings, health_interval: float) -> None:
    """Routes requests to `pool` until a signal comes. With a `prefill_pool`, `pool` holds the decode nodes."""
    http_server = HttpServer(settings)
    replicas = list(pool.replicas)
    if prefill_pool:
        replicas += prefill_pool.replicas
    session = aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS),
        cookie_jar=aiohttp.DummyCookieJar(),
    )
    health_checker = HealthChecker(session, health_interval)
    forwarder = Forwarder(session, health_checker, http_server.registry)
    _add_health_route(http_server.app, pool, prefill_pool, replicas)
    _add_api_routes(http_server.app, pool, prefill_pool, forwarder)
    _add_gauges(http_server.registry, replicas)

    async with session, asyncio.TaskGroup() as tasks:
        watchers = [tasks.create_task(health_checker.watch(replica)) for replica in replicas]
        await http_server.serve()
        for watcher in watchers:
            watcher.cancel()


def _add_health_route(app: FastAPI, pool: Pool, prefill_pool: Pool | None, replicas: Sequence[Replica]) -> None:
    @app.head("/health", include_in_schema=False)
    @app.get("/health")
    async def health() -> Response:
        pool.require_healthy_replica()
        if prefill_pool:
            prefill_pool.require_healthy_replica()
        num_healthy = sum(replica.healthy for replica in replicas)
        return json_response({"status": "ok", "healthy": num_healthy, "replicas": len(replicas)})


def _add_api_routes(app: FastAPI, pool: Pool, prefill_pool: Pool | None, forwarder: Forwarder) -> None:
    @app.post("/v1/chat/completions")
    @app.post("/v1/completions")
    @app.post("/v1/responses")
    @app.post("/v1/messages")
    async def generate(request: Request) -> Response:
        fields = body_fields(RequestContext.of(request).body)
        keys, response_store = prefix_keys(fields), store_id_needed_by(fields)
        del fields  # they may be large, and this call lasts until the response begins
        return await forwarder.forward(request, pool, prefill_pool, keys, response_store)

    @app.get("/v1/responses/{response_id}")
    @app.delete("/v1/responses/{response_id}")
    async def ask_owner(response_id: str, request: Request) -> Response:
        refuse_replay(request)
        response_store = store_id_of(response_id)
        if response_store is None:
            raise ApiError(404, not_stored_message(response_id))
        return await forwarder.forward(request, pool, prefill_pool=None, keys=(), response_store=response_store)

    @app.get("/v1/models")
    @app.get("/v1/models/{name:path}")
    @app.get("/tokenizer_info")
    @app.post("/v1/messages/count_tokens")
    @app.post("/v1/embeddings")
    @app.post("/v1/rerank")
    @app.post("/v2/rerank", include_in_schema=False)
    @app.post("/rerank", include_in_schema=False)
    @app.post("/v1/score")
    @app.post("/score", include_in_schema=False)
    @app.post("/tokenize")
    @app.post("/detokenize")
    async def ask_any(request: Request) -> Response:
        if ".." in request.scope["path"].split("/"):  # such a name would reach another of the replica's routes
            message = "no model has such a name; GET /v1/models lists the names"
            raise ApiError(404, message, param="model", code="model_not_found")
        return await forwarder.forward(request, pool, prefill_pool=None, keys=())

    add_request_bodies_to_openapi(app)


def _add_gauges(registry: CollectorRegistry, replicas: Sequence[Replica]) -> None:
    is_up = Gauge("engine_router_replica_up", "Whether a replica is healthy", ["replica"], registry=registry)
    open_requests = Gauge(
        "engine_router_open_requests", "Requests that a replica is answering", ["replica"], registry=registry
    )

    def add_series(replica: Replica) -> None:
        is_up.labels(replica.url).set_function(lambda: replica.healthy)
        open_requests.labels(replica.url).set_function(lambda: replica.open_requests)

    for replica in replicas:
        add_series(replica)

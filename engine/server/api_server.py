"""The API server's process: it listens, starts the engine core's process, serves, and shuts both down."""

import asyncio
import gc
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client import CollectorRegistry

from engine.config.engine_args import EngineArgs
from engine.server.core.client import EngineCoreClient
from engine.server.core.messages import CoreFailed, CoreReady
from engine.server.core.metrics import Metrics
from engine.server.core.vllm_metrics import MetricsWithVllmNames
from engine.server.disaggregation.node_role import NodeRole
from engine.server.http.app import HttpServer, json_response
from engine.server.http.middleware import log
from engine.server.protocols.anthropic.routes import add_anthropic_routes
from engine.server.protocols.openai.routes import add_openai_routes
from engine.server.protocols.openapi import add_request_bodies_to_openapi
from engine.server.protocols.pooling.routes import add_pooling_routes
from engine.server.protocols.request_runner import RequestRunner
from engine.server.protocols.responses.routes import add_responses_routes
from engine.server.protocols.responses.store import ResponseStore
from engine.server.protocols.served_model import ServedModel
from engine.server.protocols.weight_updates import add_weight_update_route
from engine.server.settings import DisaggregationSettings, HttpSettings, ModelSettings

# The server stays up this long after the engine core has failed, so that a health probe can read the cause.
_LINGER_SECONDS = 1


async def serve(
    model: str,
    engine_options: Mapping[str, Any],
    http_settings: HttpSettings,
    model_settings: ModelSettings,
    disaggregation_settings: DisaggregationSettings,
) -> CoreFailed | None:
    """Serves until a signal comes, and returns None; or until the engine core fails, and returns that failure."""
    http_server = HttpServer(http_settings)
    node_role = NodeRole(disaggregation_settings, http_server)
    engine_registry = CollectorRegistry()
    core_client = EngineCoreClient(Metrics(engine_registry), model_settings)
    http_server.registry.register(MetricsWithVllmNames(engine_registry, model_settings.served_model_name[0]))
    runner = RequestRunner(core_client, node_role)
    _add_routes(http_server.app, runner, core_client, node_role, model_settings)

    async def accept_requests_once_loaded() -> None:
        ready = await core_client.wait_until_ready()
        runner.model = await asyncio.to_thread(
            ServedModel.create, ready, model_settings, EngineArgs.from_dict(engine_options)
        )
        gc.freeze()  # a full collection would otherwise pause every stream to walk the imported modules
        _log_ready(runner.model, ready, node_role)

    async def shut_down_if_the_core_fails() -> None:
        await core_client.wait_for_failure()
        if runner.model:
            await asyncio.sleep(_LINGER_SECONDS)
        http_server.drain(http_settings.shutdown_timeout)

    # The engine core's process inherits the KV port's socket, and this process then closes its own copy.
    with node_role.kv_listener or nullcontext():
        init_message = node_role.init_message(model_settings.max_queue_length, http_settings.log_level)
        init_message.lora_modules = model_settings.lora_modules
        await core_client.start(model, engine_options, init_message)
    try:
        async with asyncio.TaskGroup() as tasks:
            watchers = [
                tasks.create_task(accept_requests_once_loaded()),
                tasks.create_task(shut_down_if_the_core_fails()),
            ]
            await http_server.serve()
            await http_server.wait_while(lambda: core_client.is_busy)  # a prefill node may still be sending KV
            for watcher in watchers:
                watcher.cancel()
        return core_client.failure
    finally:
        await core_client.stop()


def _add_routes(
    app: FastAPI, runner: RequestRunner, core_client: EngineCoreClient, node_role: NodeRole, settings: ModelSettings
) -> None:
    store = ResponseStore(settings.response_store_bytes)

    @app.head("/health", include_in_schema=False)
    @app.get("/health")
    async def health(request: Request) -> Response:
        runner.require_model()
        return json_response({"status": "ok", **node_role.health_fields(request), "response_store": store.id})

    add_openai_routes(app, runner)
    add_responses_routes(app, runner, store)
    add_anthropic_routes(app, runner)
    add_pooling_routes(app, runner)
    if settings.weight_update_dir is not None:
        add_weight_update_route(app, runner, core_client, settings.weight_update_dir)
    add_request_bodies_to_openapi(app)


def _log_ready(model: ServedModel, ready: CoreReady, node_role: NodeRole) -> None:
    role = ""
    if node_role.role == "prefill":
        role = f", as a prefill node with KV port {node_role.kv_port}"
    elif node_role.role == "decode":
        role = ", as a decode node"
    log.info("Ready: %s on %s, with a context of %d tokens%s", model.names[0], ready.backend, ready.max_model_len, role)

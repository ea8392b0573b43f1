"""A server's life: listen, load, serve, and drain or die."""

import asyncio
import gc
from collections.abc import Mapping
from contextlib import nullcontext

from engine.server.core.client import EngineCoreClient
from engine.server.core.messages import CoreFailed
from engine.server.core.metrics import Metrics
from engine.server.disaggregation.node_role import NodeRole
from engine.server.http.app import HttpServer
from engine.server.http.middleware import log
from engine.server.protocols.openai.routes import Routes
from engine.server.protocols.served_model import ServedModel
from engine.server.settings import DisaggregationSettings, HttpSettings, ModelSettings

_LINGER_SECONDS = 1  # after a death, so that a probe can read its cause


async def serve(
    model: str,
    options: Mapping[str, object],
    http: HttpSettings,
    served: ModelSettings,
    splitting: DisaggregationSettings,
) -> CoreFailed | None:
    """Gives what ended the step loop, unless it was asked to end."""
    host = HttpServer(http)
    node_role = NodeRole(splitting, host)
    step_loop = EngineCoreClient(Metrics(host.registry), served)
    routes = Routes(host.app, step_loop, node_role)

    async def open_when_loaded() -> None:
        ready = await step_loop.loaded()
        routes.model = await asyncio.to_thread(ServedModel.of, ready, served)
        gc.freeze()  # a full collection would otherwise pause every stream to walk the imported modules
        role = {"prefill": f", as a prefill node with KV port {node_role.port}", "decode": ", as a decode node"}
        facts = routes.model.names[0], ready.backend, ready.max_model_len, role.get(node_role.role, "")
        log.info("Ready: %s on %s, with a context of %d tokens%s", *facts)

    async def close_when_broken() -> None:
        await step_loop.broken()
        await asyncio.sleep(_LINGER_SECONDS if routes.model else 0)
        host.drain(http.shutdown_timeout)

    with node_role.listener or nullcontext():  # from here on the step loop alone has the KV port
        await step_loop.start(model, options, node_role.join(served.max_queue_length))
    try:
        async with asyncio.TaskGroup() as tasks:
            watchers = [tasks.create_task(watch()) for watch in (open_when_loaded, close_when_broken)]
            await host.serve()
            await host.outlast(lambda: step_loop.is_busy)  # a prefill node's transfers
            for watcher in watchers:
                watcher.cancel()
        return step_loop.failure
    finally:
        await step_loop.stop()

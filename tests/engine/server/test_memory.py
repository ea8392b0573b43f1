"""The HTTP process keeps nothing of a request that has ended."""

import asyncio
import gc
import weakref

from prometheus_client import CollectorRegistry
from starlette.responses import Response

from engine.server.http.middleware import RequestMiddleware
from engine.server.settings import HttpSettings


def test_a_request_is_freed_without_the_garbage_collector_while_the_server_still_holds_its_scope():
    scope, exchanges = {"type": "http", "path": "/", "headers": []}, []
    incoming = [{"type": "http.request", "body": b"{}", "more_body": False}]

    async def app(scope, receive, send):
        exchanges.append(weakref.ref(scope["request_context"]))
        await Response()(scope, receive, send)

    async def receive():
        return incoming.pop() if incoming else await asyncio.Future()

    async def send(message):
        await asyncio.sleep(0)

    gc.disable()
    try:
        asyncio.run(
            RequestMiddleware(HttpSettings(access_log=False), CollectorRegistry()).wrap(app)(scope, receive, send)
        )
        assert [context() for context in exchanges] == [None]
    finally:
        gc.enable()

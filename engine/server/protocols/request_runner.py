"""Takes a request of any API from its body to its response.

Work that takes time in proportion to a request's size, such as tokenising, runs on threads and not on the event loop.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import TypeVar

from fastapi import Request, Response

from engine.frontend.output_processor import EngineRequest
from engine.server.core.client import EngineCoreClient
from engine.server.core.output_collector import RequestOutputCollector
from engine.server.disaggregation.node_role import NodeRole
from engine.server.http.app import json_response
from engine.server.http.errors import ApiError
from engine.server.http.middleware import RequestContext
from engine.server.http.sse import EventStream
from engine.server.protocols.adapter import GenerationAdapter, PoolingAdapter
from engine.server.protocols.event_builder import EventBuilder
from engine.server.protocols.served_model import ServedModel

T = TypeVar("T")

_NUM_THREADS = 4
# Up to this many tokens and logprobs are written on the event loop, in less time than a thread would take to answer.
_MAX_ENTRIES_ON_EVENT_LOOP = 500


class RequestRunner:
    def __init__(self, core_client: EngineCoreClient, node_role: NodeRole) -> None:
        self.model: ServedModel | None = None  # None until the model is loaded
        self._core_client = core_client
        self._node_role = node_role
        self._threads = ThreadPoolExecutor(_NUM_THREADS)

    def require_model(self) -> ServedModel:
        """Returns the model, or raises a 503 if it is still loading or the engine core has stopped."""
        self._core_client.check_alive()
        if self.model is None:
            raise ApiError(503, "the model is still loading", code="loading")
        return self.model

    async def process_body(self, request: Request, process: Callable[[bytes, ServedModel], T]) -> T:
        """Calls `process` with the request's body, on a thread, while the request holds a place in the queue."""
        model = self.require_model()
        context = RequestContext.of(request)
        body = context.body
        context.body = b""  # the body may be large, and the context lives until the response has ended
        with self._core_client.place_in_queue():
            try:
                return await self._run_on_thread(lambda: process(body, model))
            except RecursionError:
                raise ApiError(400, "the body is nested too deeply", code="invalid_json") from None

    async def generate(
        self, request: Request, create_adapter: Callable[[bytes, ServedModel], GenerationAdapter]
    ) -> Response:
        """Answers a request that generates text, whole or as a stream."""
        prefill_address = self._node_role.prefill_address(request)
        adapter = await self.process_body(request, create_adapter)

        engine_requests = adapter.request.engine_requests
        if prefill_address:
            engine_requests = [replace(each, prefill_address=prefill_address) for each in engine_requests]
        collector = self._submit(request, engine_requests, prompt_only=adapter.request.prompt_only)

        event_builder = EventBuilder(adapter.request)
        if not adapter.request.stream:
            body = await self._whole_response(adapter, collector, event_builder)
            return Response(body, media_type="application/json")
        first_events, is_last = await self._next_events(adapter, collector, event_builder)
        return EventStream(first_events, self._later_events(adapter, collector, event_builder, is_last))

    async def pool(self, request: Request, create_adapter: Callable[[bytes, ServedModel], PoolingAdapter]) -> Response:
        """Answers a request for embeddings or scores."""
        adapter = await self.process_body(request, create_adapter)
        collector = self._submit(request, adapter.engine_requests, prompt_only=False)
        await collector.wait_until_finished()
        deltas = sorted((delta for delta, _ in collector.take_deltas()), key=lambda delta: delta.prompt_index)
        results = [delta.prompt_info for delta in deltas if delta.prompt_info]
        request_id = RequestContext.of(request).id
        return await self._run_on_thread(lambda: json_response(adapter.response(request_id, results)))

    def _submit(
        self, request: Request, engine_requests: Sequence[EngineRequest], *, prompt_only: bool
    ) -> RequestOutputCollector:
        """The exit stack aborts the request in the engine core if the client disconnects or the request times out."""
        context = RequestContext.of(request)
        collector = context.exit_stack.enter_context(
            self._core_client.submit(engine_requests, arrival_time=context.arrival_time, prompt_only=prompt_only)
        )
        context.exit_stack.callback(_log_usage, context, collector)
        return collector

    async def _whole_response(
        self, adapter: GenerationAdapter, collector: RequestOutputCollector, event_builder: EventBuilder
    ) -> bytes:
        await collector.wait_until_finished()
        num_entries = collector.num_buffered_entries
        deltas = collector.take_deltas()
        return await self._write(lambda: adapter.write_response(event_builder.whole_updates(deltas)), num_entries)

    async def _next_events(
        self, adapter: GenerationAdapter, collector: RequestOutputCollector, event_builder: EventBuilder
    ) -> tuple[bytes, bool]:
        """Waits for more output. Returns its server-sent events, and whether they end the stream."""
        await collector.wait_for_output()
        num_entries = collector.num_buffered_entries
        deltas = collector.take_deltas()
        is_last = collector.has_succeeded

        def write() -> bytes:
            return adapter.write_stream_events(event_builder.stream_updates(deltas), is_last=is_last)

        return await self._write(write, num_entries), is_last

    async def _later_events(
        self, adapter: GenerationAdapter, collector: RequestOutputCollector, event_builder: EventBuilder, is_last: bool
    ) -> AsyncIterator[bytes]:
        while not is_last:
            events, is_last = await self._next_events(adapter, collector, event_builder)
            if events:
                yield events

    async def _write(self, write: Callable[[], bytes], num_entries: int) -> bytes:
        if num_entries > _MAX_ENTRIES_ON_EVENT_LOOP:
            return await self._run_on_thread(write)
        return write()

    async def _run_on_thread(self, function: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._threads, function)


def _log_usage(context: RequestContext, collector: RequestOutputCollector) -> None:
    usage = collector.usage
    context.log_fields = f" prompt={usage.prompt_tokens} cached={usage.cached_tokens} output={usage.completion_tokens}"

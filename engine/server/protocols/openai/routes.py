"""The server's routes. Whatever takes time in proportion to a request runs off the event loop."""

import asyncio
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import msgspec
from fastapi import FastAPI, Request, Response

from engine.server.core.client import EngineCoreClient
from engine.server.core.jobs import Job
from engine.server.disaggregation.node_role import NodeRole
from engine.server.http.errors import ApiError
from engine.server.http.middleware import RequestContext
from engine.server.http.sse import EventStream
from engine.server.protocols.openai import tokenization
from engine.server.protocols.openai.bodies import ChatBody, CompletionBody, DetokenizeBody, TokenizeBody
from engine.server.protocols.openai.chat import ChatHandler
from engine.server.protocols.openai.completions import CompletionHandler
from engine.server.protocols.openai.handler import GenerationHandler
from engine.server.protocols.openai.openapi import describe
from engine.server.protocols.openai.parsing import B, read_body
from engine.server.protocols.served_model import ServedModel

T = TypeVar("T")

_THREADS = 4
_LIGHT_ENTRIES = 500  # so few tokens and logprobs are written in less time than a thread takes to answer


class Routes:
    def __init__(self, app: FastAPI, step_loop: EngineCoreClient, node_role: NodeRole) -> None:
        self.model: ServedModel | None = None  # until it is loaded
        self._step_loop, self._node_role = step_loop, node_role
        self._threads = ThreadPoolExecutor(_THREADS)
        app.get("/health")(self.health)
        app.head("/health", include_in_schema=False)(self.health)
        app.get("/v1/models")(self.models)
        app.get("/v1/models/{name:path}")(self.one_model)
        app.post("/v1/chat/completions")(self.chat)
        app.post("/v1/completions")(self.completions)
        app.post("/tokenize")(self.tokenize)
        app.post("/detokenize")(self.detokenize)
        describe(app)

    async def health(self, request: Request) -> Response:
        self._loaded()
        return _json({"status": "ok", **self._node_role.health_fields(request)})

    async def models(self) -> Response:
        model = self._loaded()
        return _json({"object": "list", "data": [model.model_card(name) for name in model.names]})

    async def one_model(self, name: str) -> Response:
        model = self._loaded()
        return _json(model.model_card(model.name_for(name)))

    async def tokenize(self, request: Request) -> Response:
        return _json(await self._prepare(RequestContext.of(request), TokenizeBody, tokenization.tokenize))

    async def detokenize(self, request: Request) -> Response:
        return _json(await self._prepare(RequestContext.of(request), DetokenizeBody, tokenization.detokenize))

    async def chat(self, request: Request) -> Response:
        return await self._generate(request, ChatBody, ChatHandler)

    async def completions(self, request: Request) -> Response:
        return await self._generate(request, CompletionBody, CompletionHandler)

    def _loaded(self) -> ServedModel:
        self._step_loop.check_alive()
        if self.model is None:
            raise ApiError(503, "the model is still loading", code="loading")
        return self.model

    async def _prepare(self, context: RequestContext, kind: type[B], work: Callable[[B, ServedModel], T]) -> T:
        model, body, context.body = self._loaded(), context.body, b""
        with self._step_loop.place():
            try:
                return await self._aside(lambda: work(read_body(body, kind), model))
            except RecursionError:
                raise ApiError(400, "the body is nested too deeply", code="invalid_json") from None

    async def _generate(
        self, request: Request, kind: type[B], make: Callable[[B, ServedModel, str], GenerationHandler]
    ) -> Response:
        context, source = RequestContext.of(request), self._node_role.source(request)
        task = await self._prepare(context, kind, lambda body, model: make(body, model, context.id))
        prompts = [prompt.prompt for prompt in task.prompts]
        job = context.exits.enter_context(self._step_loop.run(prompts, task.params, source, context.arrival))
        context.exits.callback(_note, context, job)
        first, last = await self._next(task, job)
        if not task.stream:
            return Response(first, media_type="application/json")
        return EventStream(first, self._rest(task, job, last))

    async def _rest(self, task: GenerationHandler, job: Job, last: bool) -> AsyncIterator[bytes]:
        while not last:
            events, last = await self._next(task, job)
            if events:
                yield events

    async def _next(self, task: GenerationHandler, job: Job) -> tuple[bytes, bool]:
        """The next part of the response, and whether it is the last."""
        try:
            await job.wait(to_the_end=not task.stream)
        except ApiError as error:
            if error.param == "structured_outputs" and task.grammar:
                error.param = task.grammar.field
            raise
        heavy, deltas, last = job.entries > _LIGHT_ENTRIES, job.take_deltas(), not (job.unfinished or job.error)

        def write() -> bytes:
            return task.events(deltas, last=last) if task.stream else task.whole(deltas)

        return await self._aside(write) if heavy else write(), last

    async def _aside(self, work: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._threads, work)


def _json(value: object) -> Response:
    return Response(msgspec.json.encode(value), media_type="application/json")


def _note(context: RequestContext, job: Job) -> None:
    context.note = f" prompt={job.prompt_tokens} cached={job.cached_tokens} output={job.completion_tokens}"

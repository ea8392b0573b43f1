"""The routes of OpenAI's API, and vLLM's /tokenize, /detokenize and /tokenizer_info."""

from fastapi import FastAPI, Request, Response

from engine.server.http.app import json_response
from engine.server.http.middleware import RequestContext
from engine.server.protocols.openai import tokenization
from engine.server.protocols.openai.bodies import ChatBody, CompletionBody
from engine.server.protocols.openai.chat import ChatAdapter
from engine.server.protocols.openai.completions import CompletionAdapter
from engine.server.protocols.openai.parsing import parse_body
from engine.server.protocols.request_runner import RequestRunner
from engine.server.protocols.served_model import ServedModel


def add_openai_routes(app: FastAPI, runner: RequestRunner) -> None:
    @app.get("/v1/models")
    async def models() -> Response:
        model = runner.require_model()
        return json_response({"object": "list", "data": [_model_card(model, name) for name in model.names]})

    @app.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Response:
        model = runner.require_model()
        return json_response(_model_card(model, model.resolve_name(name)))

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        request_id = RequestContext.of(request).id

        def create_adapter(body: bytes, model: ServedModel) -> ChatAdapter:
            return ChatAdapter(parse_body(body, ChatBody), model, request_id)

        return await runner.generate(request, create_adapter)

    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        request_id = RequestContext.of(request).id

        def create_adapter(body: bytes, model: ServedModel) -> CompletionAdapter:
            return CompletionAdapter(parse_body(body, CompletionBody), model, request_id)

        return await runner.generate(request, create_adapter)

    @app.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        return json_response(await runner.process_body(request, tokenization.tokenize))

    @app.post("/detokenize")
    async def detokenize(request: Request) -> Response:
        return json_response(await runner.process_body(request, tokenization.detokenize))

    @app.get("/tokenizer_info")
    async def tokenizer_info() -> Response:
        return json_response(tokenization.tokenizer_info(runner.require_model()))


def _model_card(model: ServedModel, name: str) -> dict[str, object]:
    return {
        "id": name,
        **({"parent": model.names[0]} if name in model.adapters else {}),
        "object": "model",
        "created": model.created,
        "owned_by": "paddock",
        "max_model_len": model.input_processor.max_model_len,
    }

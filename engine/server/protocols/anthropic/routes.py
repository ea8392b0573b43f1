"""The routes of Anthropic's Messages API."""

from fastapi import FastAPI, Request, Response

from engine.server.http.app import json_response
from engine.server.http.middleware import RequestContext
from engine.server.protocols.anthropic.adapter import MessagesAdapter
from engine.server.protocols.anthropic.bodies import CountTokensBody, MessagesBody
from engine.server.protocols.anthropic.request import to_chat_body
from engine.server.protocols.openai.chat_request import to_prompt_conversation
from engine.server.protocols.openai.parsing import parse_body
from engine.server.protocols.request_runner import RequestRunner
from engine.server.protocols.served_model import ServedModel


def add_anthropic_routes(app: FastAPI, runner: RequestRunner) -> None:
    @app.post("/v1/messages")
    async def create_message(request: Request) -> Response:
        request_id = RequestContext.of(request).id

        def create_adapter(body: bytes, model: ServedModel) -> MessagesAdapter:
            return MessagesAdapter(parse_body(body, MessagesBody), model, request_id)

        return await runner.generate(request, create_adapter)

    @app.post("/v1/messages/count_tokens")
    async def count_tokens(request: Request) -> Response:
        return json_response({"input_tokens": await runner.process_body(request, _count_tokens)})


def _count_tokens(raw_body: bytes, model: ServedModel) -> int:
    body = parse_body(raw_body, CountTokensBody)
    model.resolve_name(body.model)  # refuses the name of another model
    prompt = model.chat_processor.render(to_prompt_conversation(to_chat_body(body, model)))
    return len(model.input_processor.encode(prompt, add_special_tokens=False))

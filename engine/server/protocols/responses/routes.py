"""The routes of the Responses API."""

from fastapi import FastAPI, Request, Response

from engine.server.http.app import json_response
from engine.server.http.errors import ApiError
from engine.server.protocols.openai.parsing import parse_body
from engine.server.protocols.request_runner import RequestRunner
from engine.server.protocols.responses.adapter import ResponsesAdapter
from engine.server.protocols.responses.bodies import ResponsesBody
from engine.server.protocols.responses.store import ResponseStore, not_stored_message
from engine.server.protocols.served_model import ServedModel


def add_responses_routes(app: FastAPI, runner: RequestRunner, store: ResponseStore) -> None:
    @app.post("/v1/responses")
    async def create_response(request: Request) -> Response:
        def create_adapter(body: bytes, model: ServedModel) -> ResponsesAdapter:
            return ResponsesAdapter(parse_body(body, ResponsesBody), model, store)

        return await runner.generate(request, create_adapter)

    @app.get("/v1/responses/{response_id}")
    async def retrieve_response(response_id: str, request: Request) -> Response:
        refuse_replay(request)
        stored = store.get(response_id)
        if stored is None:
            raise ApiError(404, not_stored_message(response_id))
        return Response(stored.response, media_type="application/json")

    @app.delete("/v1/responses/{response_id}")
    async def delete_response(response_id: str) -> Response:
        if not store.delete(response_id):
            raise ApiError(404, not_stored_message(response_id))
        return json_response({"id": response_id, "object": "response", "deleted": True})


def refuse_replay(request: Request) -> None:
    if request.query_params.get("stream", "false") != "false":
        raise ApiError(400, "a stored response cannot be streamed", param="stream", code="unsupported_parameter")

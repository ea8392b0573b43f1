"""Adds the request bodies to /openapi.json. FastAPI does not see them, because msgspec parses them."""

from typing import Any

import msgspec
from fastapi import FastAPI

from engine.server.protocols.anthropic.bodies import CountTokensBody, MessagesBody
from engine.server.protocols.openai.bodies import Body, ChatBody, CompletionBody, DetokenizeBody, TokenizeBody
from engine.server.protocols.pooling.bodies import EmbeddingBody, RerankBody, ScoreBody
from engine.server.protocols.responses.bodies import ResponsesBody

_BODY_OF_PATH: dict[str, type[Body]] = {
    "/v1/chat/completions": ChatBody,
    "/v1/completions": CompletionBody,
    "/v1/responses": ResponsesBody,
    "/v1/messages": MessagesBody,
    "/v1/messages/count_tokens": CountTokensBody,
    "/v1/embeddings": EmbeddingBody,
    "/v1/rerank": RerankBody,
    "/v1/score": ScoreBody,
    "/tokenize": TokenizeBody,
    "/detokenize": DetokenizeBody,
}


def add_request_bodies_to_openapi(app: FastAPI) -> None:
    def openapi() -> dict[str, Any]:
        document = FastAPI.openapi(app)
        references, schemas = msgspec.json.schema_components(
            _BODY_OF_PATH.values(), ref_template="#/components/schemas/{name}"
        )
        for (path, body_type), reference in zip(_BODY_OF_PATH.items(), references, strict=True):
            content = {"application/json": {"schema": reference}}
            document["paths"][path]["post"]["requestBody"] = {"required": True, "content": content}
            properties = schemas[body_type.__name__]["properties"]
            for name, value in body_type.no_op_values.items():
                properties[name] = {"const": value}
            for name in sorted(body_type.ignored_fields):
                properties[name] = {"description": "Has no effect."}
        components = document.setdefault("components", {})
        components.setdefault("schemas", {}).update(schemas)
        return document

    app.openapi = openapi  # type: ignore[method-assign]

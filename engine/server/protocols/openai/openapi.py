"""Adds the request bodies to /openapi.json. FastAPI does not see them, because msgspec parses them."""

from typing import Any

import msgspec
from fastapi import FastAPI

from engine.server.protocols.openai.bodies import (
    IGNORED_FIELDS,
    NO_OP_VALUES,
    ChatBody,
    CompletionBody,
    DetokenizeBody,
    TokenizeBody,
)

_BODY_OF_PATH = {
    "/v1/chat/completions": ChatBody,
    "/v1/completions": CompletionBody,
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
            for name, value in NO_OP_VALUES.items():
                properties[name] = {"const": value}
            for name in sorted(IGNORED_FIELDS):
                properties[name] = {"description": "Has no effect."}
        components = document.setdefault("components", {})
        components.setdefault("schemas", {}).update(schemas)
        return document

    app.openapi = openapi  # type: ignore[method-assign]

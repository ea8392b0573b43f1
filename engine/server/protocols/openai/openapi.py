"""Describes the request bodies, which msgspec reads and FastAPI does not see, in /openapi.json."""

from typing import Any

import msgspec
from fastapi import FastAPI

from engine.server.protocols.openai.bodies import (
    IGNORED,
    NEUTRAL,
    ChatBody,
    CompletionBody,
    DetokenizeBody,
    TokenizeBody,
)

_BODIES = {
    "/v1/chat/completions": ChatBody,
    "/v1/completions": CompletionBody,
    "/tokenize": TokenizeBody,
    "/detokenize": DetokenizeBody,
}


def describe(app: FastAPI) -> None:
    def document() -> dict[str, Any]:
        found = FastAPI.openapi(app)
        references, schemas = msgspec.json.schema_components(
            _BODIES.values(), ref_template="#/components/schemas/{name}"
        )
        for (path, kind), reference in zip(_BODIES.items(), references, strict=True):
            content = {"application/json": {"schema": reference}}
            found["paths"][path]["post"]["requestBody"] = {"required": True, "content": content}
            schemas[kind.__name__]["properties"] |= {name: {"const": value} for name, value in NEUTRAL.items()}
            schemas[kind.__name__]["properties"] |= {
                name: {"description": "Has no effect."} for name in sorted(IGNORED)
            }
        found.setdefault("components", {}).setdefault("schemas", {}).update(schemas)
        return found

    app.openapi = document  # type: ignore[method-assign]

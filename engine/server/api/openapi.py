"""Describes the request bodies, which msgspec reads and FastAPI does not see, in /openapi.json."""

from typing import Any

import msgspec
from fastapi import FastAPI

from engine.server.api.bodies import IGNORED, NEUTRAL, Body


def describe(app: FastAPI, bodies: dict[str, type[Body]]) -> None:
    def document() -> dict[str, Any]:
        found = FastAPI.openapi(app)
        references, schemas = msgspec.json.schema_components(
            bodies.values(), ref_template="#/components/schemas/{name}"
        )
        for (path, kind), reference in zip(bodies.items(), references, strict=True):
            content = {"application/json": {"schema": reference}}
            found["paths"][path]["post"]["requestBody"] = {"required": True, "content": content}
            schemas[kind.__name__]["properties"] |= {name: {"const": value} for name, value in NEUTRAL.items()}
            schemas[kind.__name__]["properties"] |= {
                name: {"description": "Has no effect."} for name in sorted(IGNORED)
            }
        found.setdefault("components", {}).setdefault("schemas", {}).update(schemas)
        return found

    app.openapi = document  # type: ignore[method-assign]

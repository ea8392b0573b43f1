"""POST /v1/update_weights, which replaces the model's weights. A server has it only with --weight-update-dir."""

import os
from pathlib import Path

from fastapi import FastAPI, Request, Response

from engine.config.field_errors import FieldError
from engine.server.core.client import EngineCoreClient
from engine.server.http.app import json_response
from engine.server.http.middleware import RequestContext
from engine.server.protocols.openai.bodies import Body
from engine.server.protocols.openai.parsing import parse_body
from engine.server.protocols.request_runner import RequestRunner


class UpdateWeightsBody(Body, kw_only=True):
    path: str  # a checkpoint's folder, either absolute or relative to --weight-update-dir


def add_weight_update_route(app: FastAPI, runner: RequestRunner, core_client: EngineCoreClient, root: str) -> None:
    allowed_root = Path(root).resolve()

    @app.post("/v1/update_weights")
    async def update_weights(request: Request) -> Response:
        # This takes no place in the queue, which a training run's own requests may have filled.
        model = runner.require_model()
        body = parse_body(RequestContext.of(request).body, UpdateWeightsBody)
        model.resolve_name(body.model)  # refuses the name of another model
        folder = _folder_within(allowed_root, body.path)
        await core_client.update_weights(str(folder))
        return json_response({"status": "ok", "path": str(folder)})


def _folder_within(root: Path, path: str) -> Path:
    if "\0" not in path:
        folder = Path(os.path.realpath(root / path))
        if folder.is_relative_to(root):
            return folder
    raise FieldError(f"path is {path!r:.200}, which is not within the server's --weight-update-dir", "path")

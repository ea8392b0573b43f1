"""`engine serve` puts a model behind an OpenAI-compatible API."""

import asyncio
import json
import sys
from argparse import Namespace
from contextlib import suppress
from pathlib import Path

from engine.cli.arguments import llm_options
from engine.cli.serving_flags import disaggregation_settings, given_fields, http_settings
from engine.config import EngineError, JsonConfig
from engine.config.engine_args import EngineArgs
from engine.config.lora import LoRARequest
from engine.frontend.chat_template import ChatTemplate
from engine.server.settings import ModelSettings


def run(arguments: Namespace) -> None:
    engine_options = llm_options(arguments)
    engine_args = EngineArgs.from_dict(engine_options)  # refuses bad options before anything starts
    model_settings = _model_settings(arguments)
    http = http_settings(arguments)
    disaggregation = disaggregation_settings(arguments)
    if model_settings.lora_modules and not engine_args.enable_lora:
        raise EngineError("--lora-modules needs --enable-lora")
    if model_settings.weight_update_dir is not None and disaggregation.splitwise_role != "mixed":
        raise EngineError("--weight-update-dir excludes --splitwise-role, because two nodes must have the same weights")

    # This import takes a second, so it comes after the checks, and a mistyped flag is reported at once.
    from engine.server.api_server import serve

    failure = asyncio.run(serve(arguments.model, engine_options, http, model_settings, disaggregation))
    if failure is None:
        return
    if failure.bad_input:
        raise EngineError(failure.message)
    sys.exit(f"engine: the engine core has stopped: {failure.message}")


def _model_settings(arguments: Namespace) -> ModelSettings:
    values = given_fields(arguments, ModelSettings)
    values.setdefault("served_model_name", [arguments.model])
    if "chat_template" in values:
        values["chat_template"] = _read_chat_template(values["chat_template"])
    values["lora_modules"] = [
        _read_lora_module(text, number) for number, text in enumerate(values.get("lora_modules", ()), 1)
    ]
    return ModelSettings(**values)


def _read_lora_module(text: str, number: int) -> LoRARequest:
    """As in vLLM, an adapter is NAME=PATH, or a JSON object with the keys `name` and `path`."""
    name, _, path = text.partition("=")
    if text.lstrip().startswith("{"):
        with suppress(ValueError, KeyError):
            fields = json.loads(text)
            name, path = fields["name"], fields["path"]
    if not name or not path:
        raise EngineError(f"--lora-modules has {text!r}; expected NAME=PATH")
    return LoRARequest(name, number, path)


def _read_chat_template(path: str) -> str:
    try:
        source = Path(path).read_text(encoding="utf-8-sig")
        if not source.strip():
            raise EngineError("it is empty")
        ChatTemplate(JsonConfig({}), source).reads("messages")  # this compiles it, and so finds any syntax error
    except (OSError, ValueError) as error:
        raise EngineError(f"--chat-template {path} cannot be used: {error}") from None
    return source

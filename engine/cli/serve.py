"""`engine serve`: a model behind OpenAI's API."""

import asyncio
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

from engine.cli.arguments import llm_options
from engine.cli.serving_flags import disaggregation_settings, given, http_settings
from engine.config import EngineError, JsonConfig
from engine.config.engine_args import EngineArgs
from engine.frontend.chat_template import ChatTemplate
from engine.server.settings import ModelSettings


def run(arguments: Namespace) -> None:
    options = llm_options(arguments)
    EngineArgs.of(options)  # refuses bad ones before anything starts
    served: dict[str, Any] = {"served_model_name": [arguments.model]} | given(arguments, ModelSettings)
    if "chat_template" in arguments:
        served["chat_template"] = _template(arguments.chat_template)
    settings = http_settings(arguments), ModelSettings(**served), disaggregation_settings(arguments)
    from engine.server.api_server import serve  # takes a second, which a mistyped flag need not wait for

    failure = asyncio.run(serve(arguments.model, options, *settings))
    if failure and failure.bad_input:
        raise EngineError(failure.message)
    if failure:
        sys.exit(f"engine: the step loop has stopped: {failure.message}")


def _template(name: str) -> str:
    try:
        source = Path(name).read_text(encoding="utf-8-sig")
        if not source.strip():
            raise EngineError("it is empty")
        ChatTemplate(JsonConfig({}), source).reads("messages")  # compiles it
    except (OSError, ValueError) as error:
        raise EngineError(f"--chat-template {name} cannot be used: {error}") from None
    return source

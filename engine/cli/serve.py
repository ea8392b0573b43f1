"""`engine serve`: a model behind OpenAI's API."""

import asyncio
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

from engine.cli.arguments import llm_options
from engine.cli.serving_flags import given, http_settings, split_settings
from engine.runtime.options import Options
from engine.server.settings import ModelSettings
from engine.spec import Config, EngineError
from engine.text.chat import ChatTemplate


def run(arguments: Namespace) -> None:
    options = llm_options(arguments)
    Options.of(options)  # refuses bad ones before anything starts
    served: dict[str, Any] = {"served_model_name": [arguments.model]} | given(arguments, ModelSettings)
    if "chat_template" in arguments:
        served["chat_template"] = _template(arguments.chat_template)
    settings = http_settings(arguments), ModelSettings(**served), split_settings(arguments)
    from engine.server.serving import serve  # takes a second, which a mistyped flag need not wait for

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
        ChatTemplate(Config({}), source).reads("messages")  # compiles it
    except (OSError, ValueError) as error:
        raise EngineError(f"--chat-template {name} cannot be used: {error}") from None
    return source

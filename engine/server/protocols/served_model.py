"""What the HTTP process knows of the model that it serves."""

import random
import time
from dataclasses import dataclass, replace

from engine.config import JsonConfig
from engine.frontend.chat_template import ChatTemplate
from engine.frontend.input_processor import InputProcessor
from engine.frontend.markers import THINK
from engine.frontend.tokenizer import Tokenizer
from engine.frontend.tool_parsers.formats import TOOL_FORMATS, ToolCallFormat, detect_tool_format
from engine.server.core.messages import CoreReady
from engine.server.http.errors import ApiError
from engine.server.settings import ModelSettings

_PLACEHOLDERS = (None, "", "default", "null")  # FastDeploy's clients send the last two


@dataclass(frozen=True)
class ServedModel:
    names: tuple[str, ...]
    created: int
    input_processor: InputProcessor
    tool_format: ToolCallFormat | None  # as chosen, or as the chat template shows it
    parses_reasoning: bool

    @classmethod
    def of(cls, ready: CoreReady, settings: ModelSettings) -> "ServedModel":
        tokenizer = None if ready.tokenizer is None else Tokenizer(ready.tokenizer)
        template = None if ready.template is None else ChatTemplate(JsonConfig(ready.template), settings.chat_template)
        source = template.source(tools=True) if template else ""
        # Where the checkpoint gives no advice, a client expects OpenAI's temperature.
        defaults = replace(ready.defaults, temperature=ready.defaults.temperature or 1.0)
        limits = ready.vocab_size, ready.max_model_len, ready.eos_tokens
        return cls(
            names=tuple(settings.served_model_name),
            created=int(time.time()),
            input_processor=InputProcessor(tokenizer, template, *limits, defaults, random.Random()),
            tool_format=detect_tool_format(source)
            if settings.tool_call_parser == "auto"
            else TOOL_FORMATS[settings.tool_call_parser],
            parses_reasoning={"auto": any(tag in source for tag in THINK), "think": True, "none": False}[
                settings.reasoning_parser
            ],
        )

    def name_for(self, asked: str | None) -> str:
        if asked in self.names:
            return asked
        if asked in _PLACEHOLDERS:
            return self.names[0]
        message = f"the model {asked!r:.200} does not exist; this server has {', '.join(self.names)}"
        raise ApiError(404, message, param="model", code="model_not_found")

    def model_card(self, name: str) -> dict[str, object]:
        facts = {"created": self.created, "owned_by": "paddock", "max_model_len": self.input_processor.max_model_len}
        return {"id": name, "object": "model", **facts}

"""What the HTTP process knows of the model that it serves."""

import random
import time
from dataclasses import dataclass, replace

from engine.runtime.intake import Intake
from engine.server.errors import ApiError
from engine.server.messages import Ready
from engine.server.settings import ModelSettings
from engine.spec import Config
from engine.text.chat import ChatTemplate
from engine.text.dialects import DIALECTS, Dialect, dialect_of
from engine.text.markers import THINK
from engine.text.tokenizer import Tokenizer

_PLACEHOLDERS = (None, "", "default", "null")  # FastDeploy's clients send the last two


@dataclass(frozen=True)
class ServedModel:
    names: tuple[str, ...]
    created: int
    intake: Intake
    dialect: Dialect | None  # as chosen, or as the chat template shows it
    thinks: bool

    @classmethod
    def of(cls, ready: Ready, settings: ModelSettings) -> "ServedModel":
        tokenizer = None if ready.tokenizer is None else Tokenizer(ready.tokenizer)
        template = None if ready.template is None else ChatTemplate(Config(ready.template), settings.chat_template)
        source = template.source(tools=True) if template else ""
        # Where the checkpoint gives no advice, a client expects OpenAI's temperature.
        defaults = replace(ready.defaults, temperature=ready.defaults.temperature or 1.0)
        limits = ready.vocab_size, ready.max_model_len, ready.eos_tokens
        return cls(
            names=tuple(settings.served_model_name),
            created=int(time.time()),
            intake=Intake(tokenizer, template, *limits, defaults, random.Random()),
            dialect=dialect_of(source) if settings.tool_call_parser == "auto" else DIALECTS[settings.tool_call_parser],
            thinks={"auto": any(tag in source for tag in THINK), "think": True, "none": False}[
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

    def card(self, name: str) -> dict[str, object]:
        facts = {"created": self.created, "owned_by": "paddock", "max_model_len": self.intake.max_model_len}
        return {"id": name, "object": "model", **facts}

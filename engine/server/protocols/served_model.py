"""What the API server's process knows about the model that it serves."""

import random
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace

from engine.config import JsonConfig
from engine.config.engine_args import EngineArgs
from engine.config.lora import LoRARequest
from engine.frontend.chat_processor import ChatProcessor
from engine.frontend.chat_template import ChatTemplate
from engine.frontend.images.prompts import ImagePrompts
from engine.frontend.input_processor import InputProcessor
from engine.frontend.output_processor import EngineRequest
from engine.frontend.tokenizer import Tokenizer
from engine.server.core.messages import CoreReady
from engine.server.http.errors import ApiError
from engine.server.protocols.openai.bodies import GenerationBody
from engine.server.settings import ModelSettings

# These mean "whatever model the server has". FastDeploy's clients send the last two.
_PLACEHOLDER_NAMES = (None, "", "default", "null")


@dataclass(frozen=True)
class ServedModel:
    names: tuple[str, ...]  # the model's own names, followed by those of its LoRA adapters
    adapters: Mapping[str, LoRARequest]  # by name
    created: int  # when the model was loaded, in Unix time
    input_processor: InputProcessor
    chat_processor: ChatProcessor

    @classmethod
    def create(cls, ready: CoreReady, settings: ModelSettings, options: EngineArgs) -> "ServedModel":
        tokenizer = None
        if ready.tokenizer is not None:
            tokenizer = Tokenizer(ready.tokenizer)
        template = None
        if ready.template is not None:
            template = ChatTemplate(JsonConfig(ready.template), settings.chat_template)
        # If the checkpoint does not ask for sampling, `LLM` is greedy, but an API client expects a temperature of 1.
        overrides = options.override_generation_config or {}
        defaults = ready.defaults
        if not defaults.temperature and "temperature" not in overrides:
            defaults = replace(defaults, temperature=1.0)
        input_processor = InputProcessor(
            tokenizer=tokenizer,
            template=template,
            vocab_size=ready.vocab_size,
            max_model_len=ready.max_model_len,
            eos_tokens=ready.eos_tokens,
            defaults=defaults,
            seeds=random.Random(options.seed),
            allows_priority=options.scheduling_policy == "priority",
            max_output_tokens=overrides.get("max_new_tokens"),
            pooling=ready.pooling,
            images=ImagePrompts.create(ready.image_config, options),
        )
        chat_processor = ChatProcessor.create(input_processor, settings.tool_call_parser, settings.reasoning_parser)
        adapters = {adapter.lora_name: adapter for adapter in settings.lora_modules}
        return cls(
            names=(*settings.served_model_name, *adapters),
            adapters=adapters,
            created=int(time.time()),
            input_processor=input_processor,
            chat_processor=replace(chat_processor, default_variables=settings.default_chat_template_kwargs),
        )

    def with_shared_fields(self, request: EngineRequest, body: GenerationBody) -> EngineRequest:
        """Returns the request with the body's priority and cache salt, and with the adapter that it names."""
        request = self.input_processor.with_scheduling(request, body.priority, body.cache_salt)
        return replace(request, lora=self.adapters.get(self.resolve_name(body.model)))

    def resolve_name(self, requested: str | None) -> str:
        """Returns the served name that a request's `model` field refers to, or raises a 404."""
        if requested in self.names:
            return requested
        if requested in _PLACEHOLDER_NAMES:
            return self.names[0]
        message = f"the model {requested!r:.200} does not exist; this server has {', '.join(self.names)}"
        raise ApiError(404, message, param="model", code="model_not_found")

"""Renders a conversation with the checkpoint's chat template, in a sandbox."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, meta, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from engine.config import EngineError, JsonConfig

Message = Mapping[str, Any]


def special_tokens(config: JsonConfig) -> dict[str, str]:
    """`bos_token` and its like, which a tokeniser's config spells as a string or as an object."""
    named = {key: value for key, value in config.values.items() if key.endswith("_token")}
    pieces = {key: value.get("content") if isinstance(value, dict) else value for key, value in named.items()}
    return {key: piece for key, piece in pieces.items() if isinstance(piece, str)}


class ChatTemplate:
    """Compiled on first use: a model with no template, or a broken one, still completes plain prompts."""

    def __init__(self, config: JsonConfig, source: str | None = None) -> None:
        """`source`, the text of chat_template.jinja, comes before the template in the tokeniser's config."""
        self.settings: dict[str, Any] = {  # all that is read of the config
            **special_tokens(config),
            "chat_template": source or config.values.get("chat_template"),
        }
        self._compiled: dict[str, tuple[Template, set[str]]] = {}

    def render(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        check_messages(messages)
        known = {"add_generation_prompt": True, "tools": None, "documents": None, **self.settings}
        template, _ = self._compile(self.source(tools=bool(variables.get("tools"))))
        with _failures():
            return template.render({**known, **variables, "messages": messages})

    def reads(self, variable: str) -> bool:
        return variable in self._compile(self.source(tools=True))[1]

    def source(self, *, tools: bool) -> str:
        """A checkpoint may have several templates, by name."""
        source = self.settings["chat_template"]
        if isinstance(source, list):
            named = {str(entry.get("name")): entry.get("template") for entry in source if isinstance(entry, dict)}
            source = named.get("tool_use" if tools else "default", named.get("default"))
        return source if isinstance(source, str) else ""

    def _compile(self, source: str) -> tuple[Template, set[str]]:
        if not source:
            raise EngineError("this checkpoint has no chat template; use its instruct version, or give a plain prompt")
        if source not in self._compiled:
            extensions = [loopcontrols, _GenerationTag]
            environment = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
            environment.filters["tojson"] = _to_json
            environment.globals |= {"raise_exception": _refuse, "strftime_now": _now}
            with _failures():
                variables = meta.find_undeclared_variables(environment.parse(source))
                self._compiled[source] = environment.from_string(source), variables
        return self._compiled[source]


@contextmanager
def _failures() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a template is a program, and its variables are the caller's
        raise EngineError(f"the chat template failed: {error}") from None


def _now(form: str) -> str:
    return datetime.now().strftime(form)


def check_messages(messages: object) -> None:
    if not isinstance(messages, list | tuple) or not messages:
        raise EngineError(f'the conversation is {messages!r:.80}; expected a list of {{"role": ..., "content": ...}}')
    for index, message in enumerate(messages):
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise EngineError(f'message {index} is {message!r:.80}; expected {{"role": ..., "content": ...}}')
        if not isinstance(message.get("content"), str) and not message.get("tool_calls"):
            raise EngineError(f"the content of message {index} is {message.get('content')!r:.80}; expected a string")


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes for HTML, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's turns for training. Here it only renders its body."""

    tags = {"generation"}  # noqa: RUF012 - Jinja's own declaration

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)

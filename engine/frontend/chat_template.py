"""Renders a conversation with the checkpoint's chat template, in Jinja's sandbox."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from engine.config import EngineError, JsonConfig

if TYPE_CHECKING:
    from engine.frontend.jinja_sandbox import CompiledTemplate

Message = Mapping[str, Any]


class ChatTemplate:
    """A template is compiled on first use, so a model with no template, or a broken one, still completes prompts."""

    def __init__(self, config: JsonConfig, source: str | None = None) -> None:
        """`config` is the tokeniser's config. `source`, the text of a Jinja file, replaces the template in it."""
        # This is all that is read from the config, so another process can build the same template from it.
        self.settings: dict[str, Any] = {
            **special_tokens(config),
            "chat_template": source or config.values.get("chat_template"),
        }
        self._compiled: dict[str, CompiledTemplate] = {}

    def render(
        self, messages: Sequence[Message], variables: Mapping[str, Any], convert: Callable[[Message], Message] = dict
    ) -> str:
        """`convert` gives each message the form that the template expects, once it has been checked."""
        check_messages(messages)
        defaults = {"add_generation_prompt": True, "tools": None, "documents": None, **self.settings}
        source = self.source(tools=bool(variables.get("tools")))
        template = self._compile(source).template
        with _template_errors():
            return template.render({**defaults, **variables, "messages": [convert(message) for message in messages]})

    def reads(self, variable: str) -> bool:
        """Returns whether the template uses a variable, such as `tools`."""
        return variable in self._compile(self.source(tools=True)).variables

    def source(self, *, tools: bool) -> str:
        """Returns the template's text, or "" if there is none.

        A checkpoint may have a list of named templates, of which `tool_use` is for conversations with tools.
        """
        source = self.settings["chat_template"]
        if isinstance(source, list):
            named = {str(entry.get("name")): entry.get("template") for entry in source if isinstance(entry, dict)}
            source = named.get("default")
            if tools and "tool_use" in named:
                source = named["tool_use"]
        if not isinstance(source, str):
            return ""
        return source

    def _compile(self, source: str) -> "CompiledTemplate":
        if not source:
            raise EngineError("this checkpoint has no chat template; use its instruct version, or give a plain prompt")
        if source not in self._compiled:
            from engine.frontend.jinja_sandbox import compile_template  # Jinja is slow to import

            with _template_errors():
                self._compiled[source] = compile_template(source)
        return self._compiled[source]


def special_tokens(config: JsonConfig) -> dict[str, str]:
    """Returns `bos_token`, `eos_token` and so on. A tokeniser's config gives each as a string or as an object."""
    tokens = {}
    for key, value in config.values.items():
        if isinstance(value, dict):
            value = value.get("content")
        if key.endswith("_token") and isinstance(value, str):
            tokens[key] = value
    return tokens


def check_messages(messages: object) -> None:
    if not isinstance(messages, list | tuple) or not messages:
        raise EngineError(f'the conversation is {messages!r:.80}; expected a list of {{"role": ..., "content": ...}}')
    for index, message in enumerate(messages):
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise EngineError(f'message {index} is {message!r:.80}; expected {{"role": ..., "content": ...}}')
        if not isinstance(message.get("content"), str) and not message.get("tool_calls"):
            raise EngineError(f"the content of message {index} is {message.get('content')!r:.80}; expected a string")


@contextmanager
def _template_errors() -> Iterator[None]:
    """A template is a program that runs on the caller's data, so any exception from it counts as bad input."""
    try:
        yield
    except Exception as error:
        raise EngineError(f"the chat template failed: {error}") from None

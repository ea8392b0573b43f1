"""Describes one way in which models write tool calls. The parser, the grammar and the prompt all read this record."""

import json
from collections.abc import Callable
from dataclasses import dataclass

from engine.frontend.markers import TOOL_CALL, Tags


@dataclass(frozen=True, kw_only=True)
class ToolCallFormat:
    """A format in which each call is a JSON object with the function's name and its arguments."""

    name: str  # the value of --tool-call-parser
    aliases: tuple[str, ...] = ()  # what vLLM and FastDeploy call the same parser
    matches_template: Callable[[str], bool]  # says whether the source of a chat template writes this format
    tags: Tags | None  # these surround each call; without them, calls are bare JSON at the start of the reply
    arguments_key: str
    separator: str  # this stands between two calls
    content_tags: Tags | None = None  # these surround an answer in words

    def call_prefix(self, name: str) -> str:
        """Returns the JSON of a call, up to where its arguments begin."""
        return f'{{"name": {json.dumps(name, ensure_ascii=False)}, "{self.arguments_key}": '

    def format_call(self, name: str, arguments: str) -> str:
        """Returns a call as the model writes it. `arguments` is JSON text."""
        call = self.call_prefix(name) + arguments + "}"
        if not self.tags:
            return call
        return f"{self.tags.open}\n{call}\n{self.tags.close}"


def writes_unsupported_syntax(template_source: str) -> bool:
    """Recognises formats that have no parser here, but whose templates share words with the supported ones."""
    return "<tool_calls>" in template_source or "<function=" in template_source


def writes_json_in_tool_call_tags(template_source: str) -> bool:
    if writes_unsupported_syntax(template_source):
        return False
    return TOOL_CALL.open in template_source and '"arguments' in template_source

"""Describes one way in which models write tool calls. The parser, the grammar and the prompt all read this record.

The calls of a reply are laid out like this, where any of the tags may be empty:

    list_tags.open  call_tags.open CALL call_tags.close  separator  call_tags.open CALL call_tags.close  list_tags.close

A CallSyntax says what each CALL looks like. Several formats share each syntax.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from engine.frontend.grammar_terms import json_term
from engine.frontend.markers import NO_TAGS, Tags
from engine.frontend.tool_parsers.reply_reader import JsonSchema, ReplyReader
from engine.frontend.tool_parsers.scanner import Reading


class CallSyntax(ABC):
    """How one call spells its function's name and its arguments."""

    @abstractmethod
    def write(self, name: str, arguments: str, index: int) -> str:
        """Returns a call as the model writes it. `arguments` is JSON text, and `index` counts the reply's calls."""

    @abstractmethod
    def term(self, name: str, parameters: JsonSchema, *, strict: bool) -> str:
        """Returns the Lark term for a call of one function."""

    def rules(self) -> list[str]:
        """Returns the Lark rules that the terms refer to."""
        return []

    @abstractmethod
    def read(self, reader: ReplyReader, start: int) -> Reading[bool]:
        """Reads a call, and returns True. What turns out not to be one is given back, from the position `start` on."""


@dataclass(frozen=True, kw_only=True)
class ToolCallFormat:
    name: str  # the value of --tool-call-parser
    aliases: tuple[str, ...] = ()  # what vLLM and FastDeploy call the same parser
    variant_of: str | None = None  # the name of a format that also stands for this one, if the template matches it
    matches_template: Callable[[str], bool]  # says whether the source of a chat template writes this format

    syntax: CallSyntax
    list_tags: Tags = NO_TAGS
    call_tags: Tags = NO_TAGS
    separator: str = ""
    list_padding: str = ""  # this follows `list_tags.open`, but is no part of the tag that the parser looks for
    other_openings: tuple[str, ...] = ()  # models are known to write these in place of `opening`
    content_tags: Tags | None = None  # these surround an answer in words
    before_reasoning: str = ""  # the model writes this before the tag that opens its reasoning content
    # Gives the id that the model expects an earlier call to have, from its id, its name and its place among all calls.
    rewrite_call_id: Callable[[str, str, int], str] | None = None

    @property
    def opening(self) -> str:
        """The tag that begins a reply's calls. Without one, calls are bare JSON at the start of the reply."""
        return self.list_tags.open or self.call_tags.open

    def format_calls(self, calls: Sequence[tuple[str, str]]) -> str:
        """Returns calls as the model writes them. Each is a function's name, and its arguments as JSON text."""
        texts = []
        for index, (name, arguments) in enumerate(calls):
            texts.append(self.call_tags.open + self.syntax.write(name, arguments, index) + self.call_tags.close)
        return self.list_tags.open + self.list_padding + self.separator.join(texts) + self.list_tags.close


def json_arguments_term(schema: JsonSchema) -> str:
    """Returns a term for JSON with the spacing and the escapes that chat templates write, and so models have learnt."""
    return json_term(schema, item_separator=", ", key_separator=": ", json_allow_general_unicode_escapes=True)

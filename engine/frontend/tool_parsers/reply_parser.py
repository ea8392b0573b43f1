"""Splits a model's reply, as it arrives, into events for its reasoning content, its answer and its tool calls."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from engine.frontend.events import OutputEvent
from engine.frontend.markers import THINK, Tags
from engine.frontend.reasoning import ReasoningState
from engine.frontend.tool_parsers import harmony
from engine.frontend.tool_parsers.reply_reader import JsonSchema, ReplyReader, parse_json
from engine.frontend.tool_parsers.scanner import WHITESPACE, Reading
from engine.frontend.tool_parsers.tool_call_format import ToolCallFormat


@dataclass(frozen=True)
class ReplyFormat:
    """What a reply may hold."""

    tool_format: ToolCallFormat
    reasoning_state: ReasoningState = "none"
    tools: Collection[str] = ()  # the names of the functions that may be called
    structured: bool = False  # the answer follows a grammar, so a tag within it is only text
    calls_only: bool = False  # a grammar allows only calls, so any other text is a call that was cut short
    parameters: Mapping[str, JsonSchema] = field(default_factory=dict)  # the schema of each function, by its name
    reasoning_tags: Tags = THINK


class ReplyParser:
    """Text that is not a call of an offered tool stays part of the answer. White space next to a tag is dropped."""

    def __init__(self, reply_format: ReplyFormat) -> None:
        self._format = reply_format
        self._reader = ReplyReader(reply_format.tools, reply_format.parameters, calls_only=reply_format.calls_only)
        self._scanner = self._reader.scanner
        if reply_format.tool_format is harmony.HARMONY:
            self._reading = harmony.read_messages(self._reader)
        else:
            self._reading = self._read_reply()

    @property
    def num_calls(self) -> int:
        return self._reader.num_calls

    def last_call_is_valid_json(self) -> bool:
        return parse_json(self._reader.events.last_arguments) is not None

    def push(self, piece: str, *, last: bool = False) -> list[OutputEvent]:
        """Takes the next piece of the reply, and returns the events that have become certain, in order."""
        self._scanner.feed(piece, last=last)
        next(self._reading, None)
        return self._reader.events.take()

    def _read_reply(self) -> Reading[None]:
        scanner = self._scanner
        tool_format = self._format.tool_format
        yield from self._read_reasoning()
        if tool_format.content_tags and not self._format.structured:
            yield from self._read_tagged_content(tool_format.content_tags)
        if not tool_format.opening:
            yield from scanner.accept_any(tool_format.other_openings, after=WHITESPACE)
        if self._format.tools:
            if self._format.structured:  # the grammar allows white space here, for the sake of a call that may follow
                yield from scanner.skip(WHITESPACE)
            if tool_format.opening:
                yield from self._read_text_and_calls()
            else:
                yield from tool_format.syntax.read(self._reader, scanner.position)
        yield from scanner.copy_rest(self._reader.add_content)

    def _read_reasoning(self) -> Reading[None]:
        scanner = self._scanner
        tags = self._format.reasoning_tags
        state = self._format.reasoning_state
        if state == "possible" and (yield from scanner.accept(tags.open, after=WHITESPACE)):
            state = "open"
        if state == "open":
            yield from scanner.skip("\n")
            yield from scanner.copy_until([tags.close], self._reader.events.add_reasoning)
        if state in ("open", "closed"):
            yield from scanner.skip("\n")

    def _read_tagged_content(self, tags: Tags) -> Reading[None]:
        scanner = self._scanner
        if (yield from scanner.accept(tags.open, after=WHITESPACE)):
            yield from scanner.skip("\n")
            yield from scanner.copy_until([tags.close], self._reader.add_content)
            yield from scanner.skip(WHITESPACE)

    def _read_text_and_calls(self) -> Reading[None]:
        while True:
            start = yield from self._read_to_opening_tag()
            if start is None:
                return
            yield from self._read_calls(start)

    def _read_to_opening_tag(self) -> Reading[int | None]:
        """Consumes the next opening tag. Returns where the white space before it began, or None if there is no tag."""
        scanner = self._scanner
        tool_format = self._format.tool_format
        openings = [tool_format.opening, *tool_format.other_openings]
        if not self._format.structured:
            return (yield from scanner.copy_until(openings, self._reader.add_content))
        start = scanner.position
        if (yield from scanner.accept_any(openings, after=WHITESPACE)):
            return start
        return None

    def _read_calls(self, start: int) -> Reading[None]:
        """Reads what follows an opening tag. If that is not a call, the text from `start` on is part of the answer."""
        scanner = self._scanner
        tool_format = self._format.tool_format
        list_tags, call_tags = tool_format.list_tags, tool_format.call_tags
        has_both_kinds_of_tag = bool(list_tags.open and call_tags.open)
        if has_both_kinds_of_tag and not (yield from scanner.accept(call_tags.open, after=WHITESPACE)):
            self._reader.give_back(start)
            return

        while True:
            if not (yield from tool_format.syntax.read(self._reader, start)):
                return
            yield from scanner.accept(call_tags.close, after=WHITESPACE, allow_truncated=True)
            start = scanner.position
            if not has_both_kinds_of_tag or not (yield from scanner.accept(call_tags.open, after=WHITESPACE)):
                break
        yield from scanner.accept(list_tags.close, after=WHITESPACE, allow_truncated=True)
        yield from scanner.skip(WHITESPACE)

"""Splits a model's reply, as it arrives, into events for its reasoning content, its answer and its tool calls."""

import json
import re
import secrets
import string
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

from engine.frontend.events import OutputEvent, ReasoningDelta, TextDelta, ToolCallDelta
from engine.frontend.markers import THINK, Tags
from engine.frontend.tool_parsers.scanner import WHITESPACE, Reading, Scanner
from engine.frontend.tool_parsers.tool_call_format import ToolCallFormat

# "none": the reply has no reasoning content.
# "possible": the reply may begin with <think>.
# "open": the prompt has written <think> already, so the reply begins within the reasoning content.
ReasoningState = Literal["none", "possible", "open"]

# The start of a call that gives its name first, up to the brace that opens its arguments.
_CALL_PREFIX = re.compile(r'\{\s*"name"\s*:\s*("(?:[^"\\]|\\.)*")\s*,\s*"(?:arguments|parameters)"\s*:\s*\{')
_CALL_KEYS = {"name", "arguments", "parameters", "type", "id"}


@dataclass(frozen=True)
class ReplyFormat:
    """What a reply may hold."""

    tool_format: ToolCallFormat
    reasoning_state: ReasoningState = "none"
    tools: Collection[str] = ()  # the names of the functions that may be called
    structured: bool = False  # the answer follows a grammar, so a tag within it is only text
    calls_only: bool = False  # a grammar allows only calls, so any other text is a call that was cut short


class ReplyParser:
    """Text that is not a call of an offered tool stays part of the answer. White space next to a tag is dropped."""

    def __init__(self, reply_format: ReplyFormat) -> None:
        self.num_calls = 0
        self._format = reply_format
        self._scanner = Scanner()
        self._events = _EventBuffer()
        self._reading = self._read_reply()

    def push(self, piece: str, *, last: bool = False) -> list[OutputEvent]:
        """Takes the next piece of the reply, and returns the events that have become certain, in order."""
        self._scanner.feed(piece, last=last)
        next(self._reading, None)
        return self._events.take()

    def _read_reply(self) -> Reading[None]:
        scanner = self._scanner
        tool_format = self._format.tool_format
        yield from self._read_reasoning()
        if tool_format.content_tags and not self._format.structured:
            yield from self._read_tagged_content(tool_format.content_tags)
        if self._format.tools:
            if tool_format.tags:
                yield from self._read_tagged_calls(tool_format.tags)
            else:
                yield from self._read_calls(scanner.position)
        yield from scanner.copy_rest(self._add_content)

    def _read_reasoning(self) -> Reading[None]:
        scanner = self._scanner
        is_open = self._format.reasoning_state == "open"
        if self._format.reasoning_state == "possible":
            is_open = yield from scanner.accept(THINK.open, after=WHITESPACE)
        if is_open:
            yield from scanner.skip("\n")
            yield from scanner.copy_until(THINK.close, self._events.add_reasoning)
            yield from scanner.skip("\n")

    def _read_tagged_content(self, tags: Tags) -> Reading[None]:
        scanner = self._scanner
        if (yield from scanner.accept(tags.open, after=WHITESPACE)):
            yield from scanner.skip("\n")
            yield from scanner.copy_until(tags.close, self._add_content)
            yield from scanner.skip(WHITESPACE)

    def _read_tagged_calls(self, tags: Tags) -> Reading[None]:
        scanner = self._scanner
        while True:
            start = yield from self._read_to_opening_tag(tags)
            if start is None:
                return
            if (yield from self._read_calls(start)):
                yield from scanner.accept(tags.close, allow_truncated=True)
                yield from scanner.skip(WHITESPACE)

    def _read_to_opening_tag(self, tags: Tags) -> Reading[int | None]:
        """Consumes the next opening tag. Returns where the white space before it began, or None if there is no tag."""
        scanner = self._scanner
        if not self._format.structured:
            return (yield from scanner.copy_until(tags.open, self._add_content))
        start = scanner.position
        if (yield from scanner.accept(tags.open, after=WHITESPACE)):
            return start
        return None

    def _read_calls(self, start: int) -> Reading[bool]:
        """Reads one call or a list of calls, and returns whether all that it read were calls.

        Whatever turns out not to be a call becomes part of the answer. If no call came first, that includes the text
        from `start` on, such as the opening tag.
        """
        scanner = self._scanner
        num_calls_before = self.num_calls
        yield from scanner.skip(WHITESPACE + "[")
        while (yield from scanner.peek()) == "{":
            if not (yield from self._read_call()):
                break
            yield from scanner.skip(WHITESPACE + ",;]")
            start = scanner.position
        leftover = scanner.text_since(start)
        self._add_content(leftover)
        return self.num_calls > num_calls_before and not leftover

    def _read_call(self) -> Reading[bool]:
        """Reads one JSON object, and returns whether it was a call of an offered tool.

        A call that gives its name first has its arguments streamed. Any other object is judged once it is complete.
        """
        scanner = self._scanner
        characters: list[str] = []
        # This stops at the bracket that opens the first nested value, or at the end of the object.
        depth = yield from scanner.copy_json(characters.append, depth=0, until=(0, 2))

        prefix = _CALL_PREFIX.fullmatch("".join(characters))
        if prefix and self._begin_call(_parse_json(prefix[1]), "{"):
            depth = yield from scanner.copy_json(self._events.add_arguments, depth=1, until=(0,))
            if depth == 0:  # the arguments are complete, so consume the rest of the call's object
                yield from scanner.copy_json(characters.append, depth=1, until=(0,))
            return True

        if depth:
            yield from scanner.copy_json(characters.append, depth=depth, until=(0,))
        return self._add_complete_call(_parse_json("".join(characters)))

    def _add_complete_call(self, call: object) -> bool:
        if not isinstance(call, dict) or not call.keys() <= _CALL_KEYS:
            return False
        arguments = call.get("arguments", call.get("parameters")) or {}
        if isinstance(arguments, str):
            arguments = _parse_json(arguments)
        if not isinstance(arguments, dict):
            return False
        return self._begin_call(call.get("name"), json.dumps(arguments))

    def _begin_call(self, name: object, arguments: str) -> bool:
        """Starts a call and returns True, unless `name` is not an offered tool."""
        if not isinstance(name, str) or name not in self._format.tools:
            return False
        self._events.begin_call(self.num_calls, name, arguments)
        self.num_calls += 1
        return True

    def _add_content(self, piece: str) -> None:
        if not self._format.calls_only:
            self._events.add_text(piece)


class _EventBuffer:
    """Collects events. The parser copies text a character at a time, so neighbouring pieces of one kind are joined."""

    def __init__(self) -> None:
        self._events: list[OutputEvent] = []
        self._call_index = 0
        # These describe the event that is still growing.
        self._kind: type[ReasoningDelta | TextDelta | ToolCallDelta] = TextDelta
        self._pieces: list[str] = []
        self._call_name: str | None = None

    def add_reasoning(self, piece: str) -> None:
        self._add(ReasoningDelta, piece)

    def add_text(self, piece: str) -> None:
        self._add(TextDelta, piece)

    def add_arguments(self, piece: str) -> None:
        self._add(ToolCallDelta, piece)

    def begin_call(self, index: int, name: str, arguments: str) -> None:
        self._close_event()
        self._call_index = index
        self._call_name = name
        self.add_arguments(arguments)

    def take(self) -> list[OutputEvent]:
        self._close_event()
        events = self._events
        self._events = []
        return events

    def _add(self, kind: type[ReasoningDelta | TextDelta | ToolCallDelta], piece: str) -> None:
        if not piece:
            return
        if kind is not self._kind:
            self._close_event()
            self._kind = kind
        self._pieces.append(piece)

    def _close_event(self) -> None:
        if not self._pieces:
            return
        text = "".join(self._pieces)
        self._pieces = []
        if self._kind is TextDelta:
            self._events.append(TextDelta(text))
        elif self._kind is ReasoningDelta:
            self._events.append(ReasoningDelta(text))
        else:
            call_id = None if self._call_name is None else _new_call_id()
            self._events.append(ToolCallDelta(self._call_index, call_id, self._call_name, text))
            self._call_name = None


def _new_call_id() -> str:
    """Returns nine letters and digits, because Mistral's chat templates refuse an id of any other form."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))


def _parse_json(text: str) -> object:
    """Returns the value of some JSON text, or None if the text is not JSON."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None

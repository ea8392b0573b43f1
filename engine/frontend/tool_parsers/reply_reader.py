"""What every tool-call format reads a reply with: the text that is arriving, and the events that are found in it."""

import json
import secrets
import string
from collections.abc import Collection, Mapping
from typing import Any

from engine.frontend.events import OutputEvent, ReasoningDelta, TextDelta, ToolCallDelta
from engine.frontend.tool_parsers.scanner import Scanner

JsonSchema = Mapping[str, Any]

CALL_ID_LENGTH = 9  # Mistral's chat templates refuse an id of any other length


class ReplyReader:
    def __init__(self, tools: Collection[str], parameters: Mapping[str, JsonSchema], *, calls_only: bool) -> None:
        """The arguments are the fields of ReplyFormat that have the same names."""
        self.scanner = Scanner()
        self.events = EventBuffer()
        self.parameters = parameters
        self.num_calls = 0
        self._tools = tools
        self._calls_only = calls_only

    def begin_call(self, name: object, arguments: str) -> bool:
        """Starts a call and returns True, unless `name` is not an offered tool. `arguments` must not be empty."""
        if not isinstance(name, str) or name not in self._tools:
            return False
        self.events.begin_call(self.num_calls, name, arguments)
        self.num_calls += 1
        return True

    def add_content(self, piece: str) -> None:
        if not self._calls_only:
            self.events.add_text(piece)

    def give_back(self, start: int) -> bool:
        """Makes the text from `start` on, which has turned out not to be a call, part of the answer. Returns False."""
        self.add_content(self.scanner.text_since(start))
        return False


class EventBuffer:
    """Collects events. The parser copies text a character at a time, so neighbouring pieces of one kind are joined."""

    def __init__(self) -> None:
        self._events: list[OutputEvent] = []
        self._call_index = 0
        self._argument_pieces: list[str] = []  # of the last call
        # These describe the event that is still growing.
        self._kind: type[ReasoningDelta | TextDelta | ToolCallDelta] = TextDelta
        self._pieces: list[str] = []
        self._call_name: str | None = None

    @property
    def last_arguments(self) -> str:
        return "".join(self._argument_pieces)

    def add_reasoning(self, piece: str) -> None:
        self._add(ReasoningDelta, piece)

    def add_text(self, piece: str) -> None:
        self._add(TextDelta, piece)

    def add_arguments(self, piece: str) -> None:
        self._argument_pieces.append(piece)
        self._add(ToolCallDelta, piece)

    def begin_call(self, index: int, name: str, arguments: str) -> None:
        self._close_event()
        self._call_index = index
        self._call_name = name
        self._argument_pieces = []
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
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(CALL_ID_LENGTH))


def parse_json(text: str) -> object:
    """Returns the value of some JSON text, or None if the text is not JSON."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None

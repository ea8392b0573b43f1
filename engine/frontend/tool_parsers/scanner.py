"""Reads text that is still arriving.

Each reading method is a generator that pauses until it has enough characters to decide. So a parser that is built from
them, with `yield from`, is written as if it had the whole text, and cannot tell how that text was cut into pieces.
"""

from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

T = TypeVar("T")
# A generator that yields whenever it needs more text, and returns its result.
Reading = Generator[None, None, T]
# A function that receives the text which a method copies.
Sink = Callable[[str], object]

WHITESPACE = " \t\r\n"


class Scanner:
    def __init__(self) -> None:
        self.position = 0
        self._characters: list[str] = []
        self._has_ended = False

    def feed(self, piece: str, *, last: bool) -> None:
        self._characters.extend(piece)
        self._has_ended = last

    def text_since(self, start: int) -> str:
        return "".join(self._characters[start : self.position])

    def peek(self) -> Reading[str]:
        """Returns the next character without consuming it. At the end of the text it returns an empty string."""
        while self.position == len(self._characters):
            if self._has_ended:
                return ""
            yield
        return self._characters[self.position]

    def take(self) -> Reading[str]:
        """Consumes and returns the next character. At the end of the text it returns an empty string."""
        character = yield from self.peek()
        self.position += len(character)
        return character

    def skip(self, characters: str) -> Reading[None]:
        """Consumes any run of the given characters."""
        while True:
            character = yield from self.peek()
            if not character or character not in characters:
                return
            self.position += 1

    def accept(self, marker: str, *, after: str = "", allow_truncated: bool = False) -> Reading[bool]:
        """Consumes any run of the characters in `after` and then `marker`, or else consumes nothing and returns False.

        With `allow_truncated`, text that ends within the marker is accepted too.
        """
        start = self.position
        yield from self.skip(after)
        for expected in marker:
            found = yield from self.take()
            if not found and allow_truncated:
                break
            if found != expected:
                self.position = start
                return False
        return True

    def accept_any(self, markers: Sequence[str], *, after: str = "") -> Reading[bool]:
        """Does what `accept` does, for the first of the markers that comes next."""
        for marker in markers:
            if (yield from self.accept(marker, after=after)):
                return True
        return False

    def read_until(self, marker: str, max_length: int) -> Reading[str | None]:
        """Consumes text up to and including `marker`, and returns the text before the marker.

        If the marker does not come within `max_length` characters, it consumes nothing and returns None.
        """
        start = self.position
        while self.position - start <= max_length:
            end = self.position
            if (yield from self.accept(marker)):
                return "".join(self._characters[start:end])
            if not (yield from self.take()):
                break
        self.position = start
        return None

    def copy_until(self, markers: Sequence[str], sink: Sink, *, trim: str = WHITESPACE) -> Reading[int | None]:
        """Copies text up to one of `markers`, and consumes the marker. A run of `trim` before it is not copied.

        Returns the position at which that run began, or None if the text ends without a marker.
        """
        first_characters = {marker[0] for marker in markers}
        while True:
            start = self.position
            yield from self.skip(trim)
            if (yield from self.peek()) in first_characters and (yield from self.accept_any(markers)):
                return start
            character = yield from self.take()
            sink(self.text_since(start))
            if not character:
                return None

    def copy_rest(self, sink: Sink) -> Reading[None]:
        while (yield from self.peek()):
            start = self.position
            self.position = len(self._characters)
            sink(self.text_since(start))

    def copy_json(self, sink: Sink, *, depth: int, until: tuple[int, ...]) -> Reading[int | None]:
        """Copies JSON, from within `depth` open brackets, up to the first bracket that brings the depth into `until`.

        Returns that depth, or None if the JSON breaks off at a tag or at the end of the text.
        """
        in_string = False
        after_backslash = False
        while True:
            character = yield from self.peek()
            if not character or (character == "<" and not in_string):
                return None
            self.position += 1
            sink(character)

            if after_backslash:
                after_backslash = False
            elif in_string:
                after_backslash = character == "\\"
                in_string = character != '"'
            elif character == '"':
                in_string = True
            elif character in "{[]}":
                depth += 1 if character in "{[" else -1
                if depth in until:
                    return depth

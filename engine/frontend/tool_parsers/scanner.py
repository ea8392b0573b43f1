"""Reads text that is still arriving.

Each method is a generator that pauses until it has the characters to decide. So a parser built from them reads as if
it had the whole text, and cannot tell how that text was cut into pieces.
"""

from collections.abc import Callable, Generator
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], object]

SPACE = " \t\r\n"


class Scanner:
    def __init__(self) -> None:
        self.at = 0
        self._text: list[str] = []
        self._ended = False

    def feed(self, piece: str, *, last: bool) -> None:
        self._text.extend(piece)
        self._ended = last

    def since(self, start: int) -> str:
        return "".join(self._text[start : self.at])

    def peek(self) -> Reading[str]:
        """The next character, or nothing at the end."""
        while self.at == len(self._text) and not self._ended:
            yield
        return self._text[self.at] if self.at < len(self._text) else ""

    def take(self) -> Reading[str]:
        character = yield from self.peek()
        self.at += len(character)
        return character

    def skip(self, characters: str) -> Reading[None]:
        while (character := (yield from self.peek())) and character in characters:
            self.at += 1

    def accept(self, marker: str, *, after: str = "", or_cut: bool = False) -> Reading[bool]:
        """Passes any run of `after` and then `marker`, or nothing at all. With `or_cut`, the text may end within it."""
        start = self.at
        yield from self.skip(after)
        for expected in marker:
            if (found := (yield from self.take())) != expected and (found or not or_cut):
                self.at = start
                return False
        return True

    def copy_until(self, marker: str, sink: Sink) -> Reading[int | None]:
        """Passes `marker`. Gives where the white space before it began, which is not copied, or None at the end."""
        while True:
            start = self.at
            yield from self.skip(SPACE)
            if (yield from self.accept(marker)):
                return start
            more = yield from self.take()
            sink(self.since(start))
            if not more:
                return None

    def copy_rest(self, sink: Sink) -> Reading[None]:
        while (yield from self.peek()):
            start, self.at = self.at, len(self._text)
            sink(self.since(start))

    def copy_json(self, sink: Sink, *, depth: int, until: tuple[int, ...]) -> Reading[int | None]:
        """Reads on from within `depth` brackets to the first bracket that brings the depth into `until`.

        Gives that depth, or None where the JSON breaks off at a tag or at the end.
        """
        quoted = escaped = False
        while (character := (yield from self.peek())) and (quoted or character != "<"):
            self.at += 1
            sink(character)
            if quoted:
                quoted, escaped = escaped or character != '"', not escaped and character == "\\"
            elif character == '"':
                quoted = True
            elif character in "{[]}":
                depth += 1 if character in "{[" else -1
                if depth in until:
                    return depth
        return None

"""Cuts streamed text at a stop string, and holds back whatever could still become one."""

from collections.abc import Sequence


class StopFilter:
    """The stop string that ends first wins, so the result does not depend on how the text was cut into pieces."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self.matched: str | None = None

    def push(self, piece: str, *, armed: bool = True) -> str:
        """The text that is now safe to show. A stop string that ends while not `armed` is ordinary text."""
        if not self._stops:
            return piece
        text = self._held + piece
        starts = {stop: text.find(stop, max(len(self._held) - len(stop) + 1, 0)) for stop in self._stops if armed}
        if found := [(start + len(stop), start, stop) for stop, start in starts.items() if start >= 0]:
            _, start, self.matched = min(found)
            self._held = ""
            return text[:start]
        safe = min(_start_of_prefix(text, stop) for stop in self._stops)
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


def _start_of_prefix(text: str, stop: str) -> int:
    """Where the longest ending of `text` begins that more text could turn into `stop`."""
    starts = range(max(len(text) - len(stop) + 1, 0), len(text))
    return next((start for start in starts if stop.startswith(text[start:])), len(text))

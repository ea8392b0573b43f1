"""Cuts streamed text at a stop string, and holds back whatever could still become one."""

from collections.abc import Sequence


class StopFilter:
    """The stop string that ends first wins, so the result does not depend on how the text was cut into pieces."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self.matched: str | None = None

    def push(self, piece: str, *, may_stop: bool = True) -> str:
        """Returns the text that is now safe to show.

        Without `may_stop`, as before `min_tokens`, a stop string that ends within this piece is ordinary text.
        """
        if not self._stops:
            return piece
        text = self._held + piece
        if may_stop:
            match = self._first_match(text)
            if match:
                start, self.matched = match
                self._held = ""
                return text[:start]
        safe_length = min(_start_of_partial_match(text, stop) for stop in self._stops)
        self._held = text[safe_length:]
        return text[:safe_length]

    def flush(self) -> str:
        """Returns the text that is being held back, for an output that has ended without a stop string."""
        held = self._held
        self._held = ""
        return held

    def _first_match(self, text: str) -> tuple[int, str] | None:
        """Returns the start and the text of the stop string that ends first, among those that end in the new piece."""
        matches = []
        for stop in self._stops:
            earliest_start = max(len(self._held) - len(stop) + 1, 0)
            start = text.find(stop, earliest_start)
            if start >= 0:
                matches.append((start + len(stop), start, stop))
        if not matches:
            return None
        _end, start, stop = min(matches)
        return start, stop


def _start_of_partial_match(text: str, stop: str) -> int:
    """Returns where the longest suffix of `text` begins that more text could turn into `stop`, or else `len(text)`."""
    for start in range(max(len(text) - len(stop) + 1, 0), len(text)):
        if stop.startswith(text[start:]):
            return start
    return len(text)

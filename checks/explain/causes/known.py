"""Finds the lines of a log that `known.toml` lists as messages of well-known tools."""

import re
import tomllib
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from itertools import accumulate

from checks.explain.causes.literals import required_literals


@dataclass(frozen=True)
class KnownCause:
    """One `[[cause]]` table of `known.toml`. The comment at the top of that file describes the fields."""

    kind: str
    weight: float
    patterns: Sequence[str] = ()
    rerun: bool = False
    prefer_first: bool = False
    is_heading: bool = False
    unless: str | None = None
    only_after: str | None = None


@dataclass(frozen=True)
class KnownMatch:
    """A line that matches a known cause, with the named groups of the pattern that it matches."""

    cause: KnownCause
    subject: str | None = None
    message: str | None = None
    location: str | None = None


@cache
def known_causes() -> list[KnownCause]:
    document = tomllib.loads(files(__package__).joinpath("known.toml").read_text(encoding="utf-8"))
    return [KnownCause(**table) for table in document["cause"]]


def match_known_causes(texts: Sequence[str]) -> dict[int, KnownMatch]:
    """Return the first matching cause for each line in `texts` that has one, by the index of the line.

    Trying hundreds of patterns on every line would be slow. So a pattern is compiled and tried only for the lines that
    contain some of its literal text.
    """
    searchable = _SearchableLines(texts)
    matches: dict[int, KnownMatch] = {}
    for cause in known_causes():
        first_index = _first_index_matching(cause.only_after, texts) if cause.only_after else 0
        for pattern in cause.patterns:
            for index in searchable.indexes_containing(required_literals(pattern), first_index):
                if index in matches:
                    continue
                match = _compile(pattern).search(texts[index])
                if match is None or (cause.unless and _compile(cause.unless).search(texts[index])):
                    continue
                matches[index] = KnownMatch(cause, **match.groupdict())
    return matches


@cache
def _compile(pattern: str) -> re.Pattern[str]:
    return re.compile(pattern)


def _first_index_matching(pattern: str, texts: Sequence[str]) -> int:
    """Return the index of the first line that matches `pattern`, or the number of lines if none does."""
    compiled = _compile(pattern)
    for index, text in enumerate(texts):
        if compiled.match(text):
            return index
    return len(texts)


class _SearchableLines:
    """Lines that are joined into one string, so that a single `str.find` searches all of them."""

    def __init__(self, texts: Sequence[str]) -> None:
        self._joined = "\n".join(texts)
        # The offset at which each line starts, and one more for the end of the last line.
        self._offsets = list(accumulate((len(text) + 1 for text in texts), initial=0))

    def indexes_containing(self, literals: Sequence[str], first_index: int) -> Iterator[int]:
        """Yield the index of each line from `first_index` on, once for each of the `literals` that it contains."""
        for literal in literals:
            offset = self._joined.find(literal, self._offsets[first_index])
            while offset >= 0:
                index = bisect_right(self._offsets, offset) - 1
                yield index
                offset = self._joined.find(literal, self._offsets[index + 1])

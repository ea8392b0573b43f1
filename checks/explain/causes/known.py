"""Finds the lines whose wording is in `known.toml`."""

import re
import tomllib
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from itertools import accumulate

from checks.explain.causes.literals import literals

# What wraps another program's output: BuildKit, Compose, a rank of a launcher, a worker of a server.
_WRAPPER = re.compile(r"#\d+ \d+\.\d+ |[\w.-]+[-_]\d+ +\| |\(\w+ pid=\d+\) ")
_REACH = 500  # characters of a line that a pattern sees at each end


@dataclass(frozen=True)
class Cause:
    """An entry of `known.toml`, which describes the fields."""

    kind: str
    weight: float
    patterns: Sequence[str] = ()
    rerun: bool = False
    first: bool = False
    heading: bool = False
    unless: str | None = None
    after: str | None = None


@dataclass(frozen=True)
class Recognised:
    cause: Cause
    subject: str | None = None
    said: str | None = None
    where: str | None = None


@cache
def causes() -> list[Cause]:
    table = tomllib.loads(files(__package__).joinpath("known.toml").read_text(encoding="utf-8"))
    return [Cause(**entry) for entry in table["cause"]]


def unwrapped(text: str) -> str:
    text = text[wrapper.end() :] if (wrapper := _WRAPPER.match(text)) else text
    return text if len(text) <= 2 * _REACH else f"{text[:_REACH]} … {text[-_REACH:]}"


def recognise(texts: Sequence[str]) -> dict[int, Recognised]:
    """By index. Each pattern costs a search for its literals, and is compiled only if that finds one."""
    whole, found = "\n".join(texts), dict[int, Recognised]()
    starts = [0, *accumulate(len(text) + 1 for text in texts)]
    for cause in causes():
        start = 0
        if cause.after:
            opening = re.compile(cause.after)
            start = next((starts[at] for at, text in enumerate(texts) if opening.match(text)), len(whole))
        for pattern in cause.patterns:
            compiled = None
            for at in _holding(literals(pattern), whole, starts, start):
                compiled = compiled or re.compile(pattern)
                match = None if at in found else compiled.search(texts[at])
                if match and not (cause.unless and re.search(cause.unless, texts[at])):
                    found[at] = Recognised(cause, **match.groupdict())
    return found


def _holding(texts: Sequence[str], whole: str, starts: Sequence[int], start: int) -> Iterator[int]:
    for text in texts:
        position = start
        while (position := whole.find(text, position)) >= 0:
            yield (at := bisect_right(starts, position) - 1)
            position = starts[at + 1]

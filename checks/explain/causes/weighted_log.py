"""The lines of a log, together with each line's weight and the known cause that it matches.

A weight says how much a line looks like the cause of a failure. `weights.py` defines the scale.
"""

import re
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

from checks.explain.causes.known import KnownMatch, match_known_causes
from checks.explain.causes.weights import is_progress_line, weigh_line
from checks.explain.log_line import LogLine

# rustc and ruff give the location of an error on the line after it, as in " --> src/main.rs:2:5".
ARROW_LOCATION = re.compile(r" +--> (?P<location>\S+:\d+)")

# The prefix that a program adds to each line of a child process.
_CHILD_PROCESS_PREFIX = re.compile(
    r"#\d+ \d+\.\d+ "  # Docker BuildKit: "#12 3.456 "
    r"|[\w.-]+[-_]\d+ +\| "  # Docker Compose: "web-1  | "
    r"|\(\w+ pid=\d+\) "  # the worker of a server: "(Worker pid=123) "
)
_CHARACTERS_AT_EACH_END = 500  # the middle of a longer line is dropped, so that no pattern takes long


@dataclass(frozen=True)
class WeightedLog:
    """Each field is looked up by a line's index. An index is not a line number, because a large log has gaps."""

    lines: Sequence[LogLine]
    texts: Sequence[str]
    """The text of each line as the program that failed wrote it, without the prefix of a parent process."""
    known: Mapping[int, KnownMatch]
    """The lines that match an entry of `known.toml` and have a weight."""
    weights: Sequence[float]

    @classmethod
    def of(cls, lines: Sequence[LogLine], harmless: Container[int] = ()) -> "WeightedLog":
        """The lines at the indexes in `harmless` get no weight, whatever they say."""
        texts = [_plain_text(line) for line in lines]
        matches = match_known_causes(_texts_for_matching(texts))
        weights: list[float] = [0] * len(lines)
        for index, text in enumerate(texts):
            if text and index not in harmless:
                known_weight = matches[index].cause.weight if index in matches else None
                weights[index] = weigh_line(lines[index], text, known_weight)
        known = {index: match for index, match in matches.items() if weights[index]}
        return cls(lines, texts, known, weights)

    def kind(self, index: int) -> str | None:
        """Return the kind of known cause that a line matches, such as `compile`, or None if it matches none."""
        return self.known[index].cause.kind if index in self.known else None

    def is_heading(self, index: int) -> bool:
        """Tell whether a line only names what failed, such as a test, and leaves the reason to the lines below it."""
        return index in self.known and self.known[index].cause.is_heading

    def distance(self, earlier: int, later: int) -> int:
        """Return how many lines apart two indexes are in the original log."""
        return self.lines[later].number - self.lines[earlier].number


def estimate_weight(line: LogLine) -> float:
    """Weigh a single line quickly, by its wording alone and without `known.toml`."""
    return weigh_line(line, _plain_text(line))


def _plain_text(line: LogLine) -> str:
    text = line.text
    prefix = _CHILD_PROCESS_PREFIX.match(text)
    if prefix:
        text = text[prefix.end() :]
    if len(text) > 2 * _CHARACTERS_AT_EACH_END:
        text = f"{text[:_CHARACTERS_AT_EACH_END]} … {text[-_CHARACTERS_AT_EACH_END:]}"
    return text


def _texts_for_matching(texts: Sequence[str]) -> list[str]:
    """Return, for each line, the text that the patterns of `known.toml` are tried on."""
    prepared = []
    for text, next_text in pairwise([*texts, ""]):
        if ARROW_LOCATION.match(next_text):
            text += next_text  # the file's extension tells a compiler's error from a linter's
        # A test that passes may have an error message in its name.
        prepared.append("" if is_progress_line(text) else text)
    return prepared

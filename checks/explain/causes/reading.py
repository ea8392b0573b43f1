"""A log's lines with what is known of each."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

from checks.explain.causes.evidence import is_passing, weight
from checks.explain.causes.known import Recognised, recognise, unwrapped
from checks.explain.log_line import LogLine

ARROW = re.compile(r" +--> (\S+:\d+)")  # how rustc and ruff give the place of the line before


@dataclass(frozen=True)
class Reading:
    """All by the index of the line."""

    lines: Sequence[LogLine]
    texts: Sequence[str]
    known: Mapping[int, Recognised]
    weights: Sequence[float]

    @classmethod
    def of(cls, lines: Sequence[LogLine]) -> "Reading":
        texts = [unwrapped(line.text) for line in lines]
        placed = (text + after if ARROW.match(after) else text for text, after in pairwise([*texts, ""]))
        known = recognise(["" if is_passing(text) else text for text in placed])
        weights = [
            weight(line, text, known[at].cause.weight if at in known else None) if text else 0
            for at, (line, text) in enumerate(zip(lines, texts, strict=True))
        ]
        return cls(lines, texts, {at: found for at, found in known.items() if weights[at]}, weights)

    def kind(self, at: int) -> str | None:
        return self.known[at].cause.kind if at in self.known else None

    def is_heading(self, at: int) -> bool:
        return at in self.known and self.known[at].cause.heading

    def distance(self, earlier: int, later: int) -> int:
        """In lines of the log, which a large one has more of than were kept."""
        return self.lines[later].number - self.lines[earlier].number

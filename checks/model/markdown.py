"""A Markdown document as lines, each marked with what a reader sees there."""

import re
from dataclasses import dataclass
from typing import Literal

BOLD_LEVEL = 7  # a bold line that stands as a heading ranks below every real one


@dataclass(frozen=True)
class Line:
    raw: str  # as written; an underlined heading spans several lines
    kind: Literal["blank", "text", "code", "heading", "task"]
    text: str = ""  # what is visible, without comments and without a heading's or a task's marks
    level: int = 0
    ticked: bool = False


@dataclass(frozen=True)
class Document:
    lines: tuple[Line, ...]


def fenced(text: str, shortest: int) -> str:
    """A run of backticks that nothing in `text` can close."""
    return "`" * max(shortest, 1 + max(map(len, re.findall("`+", text)), default=0))


def code_span(text: str) -> str:
    text = re.sub(r"[\x00-\x1f\x7f\x85\u2028\u2029]", " ", text)
    ticks, pad = fenced(text, 1), " " if "`" in text else ""
    return f"{ticks}{pad}{text}{pad}{ticks}"

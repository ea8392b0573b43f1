"""Finds statements and definitions in Python source by its brackets and indentation.

No parser is used, because the project may be written for a newer Python than the one that runs `checks`.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal, NamedTuple

# Every alternative ends at the end of the text at the latest, so that an unclosed string costs one pass.
_STRING_OR_COMMENT = re.compile(
    r'''"""(?:[^"\\]++|\\.?|"(?!""))*+(?:"""|\Z)|"(?:[^"\\\n]++|\\\r?.?)*+"?'''
    r"""|'''(?:[^'\\]++|\\.?|'(?!''))*+(?:'''|\Z)|'(?:[^'\\\n]++|\\\r?.?)*+'?"""
    r"|#[^\n]*",
    re.DOTALL,
)
_ONLY_STRING = re.compile(r'\s*[rRuU]?"\\?')
_DEFINITION = re.compile(r"(?:async\s+)?(def|class)\s+(\w+)")


class Statement(NamedTuple):
    """A logical line. `lines` are those that hold its code: comments and blank lines within it are not among them."""

    lines: list[int]
    head: str  # its first line, with each string emptied and each bracket round


@dataclass(frozen=True)
class Definition:
    name: str  # with its classes, as in `Pool.free`
    kind: Literal["function", "class"]


def _emptied(match: re.Match[str]) -> str:
    """Nothing for a comment. For a string, a stand-in that continues over as many lines."""
    text = match[0]
    return "" if text[0] == "#" else '"' + '\\\n"' * text.count("\n")


def without_strings(source: str) -> str:
    """And without comments. The lines keep their numbers."""
    return _STRING_OR_COMMENT.sub(_emptied, source)


@lru_cache(maxsize=1024)  # scope, coverage and the map each ask about the changed files
def statements(source: str) -> Sequence[Statement]:
    return list(_statements(source))


def _statements(source: str) -> Iterator[Statement]:
    lines: list[int] = []
    depth, head = 0, ""
    code = without_strings(source)
    for bracket, round_ in zip("[]{}", "()()", strict=True):
        code = code.replace(bracket, round_)
    for number, line in enumerate(code.split("\n"), 1):
        if line := line.rstrip():
            if not lines:
                head = line
            lines.append(number)
            if "(" in line or ")" in line:
                depth += line.count("(") - line.count(")")
            if depth <= 0 and line[-1] != "\\":
                yield Statement(lines, head)
                depth, lines = 0, []
    if lines:
        yield Statement(lines, head)


def statement_first_lines(source: str) -> dict[int, int]:
    """For each line of code, the line on which its statement starts."""
    return {line: lines[0] for lines, _ in statements(source) for line in lines}


def is_string(head: str) -> bool:
    """Whether the statement with this `head` is a bare string."""
    return bool(_ONLY_STRING.fullmatch(head))


def without_prose(source: str) -> list[str]:
    """The lines of code, less comments, docstrings and blank lines."""

    def without_comment(match: re.Match[str]) -> str:
        # Whitespace at the end of a line is part of a string, so a mark keeps it from being stripped.
        return "" if match[0].startswith("#") else match[0].replace("\r\n", "\n").replace("\n", "$\n")

    rows = _STRING_OR_COMMENT.sub(without_comment, source).split("\n")
    code = (lines for lines, head in statements(source) if not is_string(head))
    return [rows[line - 1].rstrip() for lines in code for line in lines]


def owners(source: str) -> dict[int, Definition]:
    """For each line of code, the function or class that it belongs to. A nested function is part of the outer one."""
    owner: dict[int, Definition] = {}
    enclosing: list[tuple[int, Definition]] = []
    decorators: list[int] = []
    for lines, head in statements(source):
        code = head.lstrip()
        indent = len(head) - len(code)
        while enclosing and enclosing[-1][0] >= indent:
            enclosing.pop()
        if code[0] == "@":
            decorators += lines
            continue
        outer = enclosing[-1][1] if enclosing else None
        if (outer is None or outer.kind == "class") and (match := _DEFINITION.match(code)):
            name = f"{outer.name}.{match[2]}" if outer else match[2]
            enclosing.append((indent, Definition(name, "class" if match[1] == "class" else "function")))
        if enclosing:
            owner.update(dict.fromkeys(decorators + lines, enclosing[-1][1]))
        decorators = []
    return owner

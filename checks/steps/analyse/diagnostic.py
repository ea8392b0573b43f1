"""What another tool says of one place."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Diagnostic:
    tool: str
    code: str
    message: str
    path: str
    line: int
    text: str  # of that line, without its indentation

"""The record of one problem that an external analysis tool reported."""

from dataclasses import dataclass

RUFF = "ruff"  # the linter
TY = "ty"  # the type checker


@dataclass(frozen=True)
class Diagnostic:
    tool: str
    """`RUFF`, `TY`, or a name from the policy's `[analyse.tools]` table."""
    code: str
    """The tool's own ID for the kind of problem, such as `F401`."""
    message: str
    path: str
    """The file, relative to the top of the repository."""
    line: int
    line_text: str
    """The text of that line without its indentation. It identifies the line when line numbers have shifted."""

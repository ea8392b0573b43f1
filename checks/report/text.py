"""Renders a report for a terminal. It always has colour codes, which the caller removes for a file or a pipe."""

import re
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from markupsafe import Markup

from checks.core.coverage import format_line_ranges
from checks.core.report import Report
from checks.report.templates import Templates
from checks.report.view import View, one_line, printable

_ANSI_CODES = {"bold": "1", "dim": "2", "red": "31", "green": "32", "yellow": "33", "cyan": "36", "reverse": "1;7"}
# The GitHub Actions runner obeys output such as `::error::` and `##[group]`. This matches the position inside such a
# prefix where a zero-width space breaks it.
_INSIDE_WORKFLOW_COMMAND = re.compile(r"(?<=^:)(?=:)|(?<=\s:)(?=:\S)|(?<=##)(?=\[)", re.MULTILINE)


def render(report: Report, templates: Templates, description_file: Path | None = None) -> str:
    """With a `description_file`, the report names that file instead of printing the suggested description."""
    view = View(report, templates.say, templates.rules)
    return templates.render(
        "report.txt.j2", escaped, FILTERS, report=report, view=view, description_file=description_file
    )


def terminal_safe(text: str) -> str:
    """Return `text` without anything that a terminal or the GitHub Actions runner would treat as a command."""
    return _INSIDE_WORKFLOW_COMMAND.sub("\N{ZERO WIDTH SPACE}", printable(text))


def escaped(value: object) -> str:
    """Return a value as one safe line. A `Markup` value comes from one of the filters, and is already safe."""
    if isinstance(value, Markup):
        return value
    return terminal_safe(one_line(value))


def _apply_style(value: object, style: str) -> Markup:
    return Markup(f"\x1b[{_ANSI_CODES[style]}m{escaped(value)}\x1b[0m")


def _keep_lines(text: str) -> Markup:
    return Markup(terminal_safe(text.rstrip("\n")))


FILTERS: Mapping[str, Callable[..., Any]] = {
    **{style: partial(_apply_style, style=style) for style in _ANSI_CODES},
    "style": _apply_style,
    "block": _keep_lines,
    "spans": format_line_ranges,
}

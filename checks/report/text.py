"""The report for a terminal. It always carries colour codes; whoever prints it drops them for a file or a pipe."""

import re
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from markupsafe import Markup

from checks.core.coverage import format_line_ranges
from checks.core.report import Report
from checks.report.templates import Templates
from checks.report.view import UNPRINTABLE, View, one_line

_STYLES = {"bold": "1", "dim": "2", "red": "31", "green": "32", "yellow": "33", "cyan": "36", "reverse": "1;7"}
_WORKFLOW_COMMAND = re.compile(r"(?<=^:)(?=:)|(?<=\s:)(?=:\S)|(?<=##)(?=\[)", re.MULTILINE)


def render(report: Report, templates: Templates, description_file: Path | None = None) -> str:
    """With `description_file`, the suggested description is pointed to instead of printed."""
    return templates.render(
        "report.txt.j2",
        escaped,
        FILTERS,
        report=report,
        view=View(report, templates.say, templates.rules),
        description_file=description_file,
    )


def terminal_safe(text: str) -> str:
    """Text that neither a terminal nor GitHub's runner will obey. A zero-width space breaks a workflow command."""
    return _WORKFLOW_COMMAND.sub("\u200b", UNPRINTABLE.sub("\ufffd", text))


def escaped(value: object) -> str:
    return value if isinstance(value, Markup) else terminal_safe(one_line(value))


def _styled(style: str, value: object) -> Markup:
    return Markup(f"\x1b[{_STYLES[style]}m{escaped(value)}\x1b[0m")


def _block(text: str) -> Markup:
    return Markup(terminal_safe(text.rstrip("\n")))


FILTERS: Mapping[str, Callable[..., Any]] = {
    **{name: partial(_styled, name) for name in _STYLES},
    "style": lambda value, name: _styled(name, value),
    "block": _block,
    "spans": format_line_ranges,
}

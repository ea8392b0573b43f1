"""Renders a report as GitHub's Markdown.

Titles, file names and test output come from the pull request's author, so every value is escaped: it cannot become
markup, a link or an @-mention. A filter returns `Markup` to say that its result is already escaped.
"""

import html
import re
import shlex
import sys
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import quote

from markupsafe import Markup

from checks.core.coverage import format_line_ranges
from checks.core.markdown_code import backtick_fence, code_span
from checks.core.report import Report
from checks.report.templates import Templates
from checks.report.view import CODE_SPAN, View, one_line, printable

_MARKDOWN_SYNTAX = re.compile(
    r"""
    [\\`*\[\]|~$]               # characters that are special anywhere
    | (?<![^\W_])_ | _(?![^\W_])  # an underscore, except inside a word
    | ^[-+=\#](?=[-+=\#\s])     # the start of a list item, a heading or a rule
    """,
    re.VERBOSE,
)
# GitHub links `@user`, `#12`, `GH-12`, `https://...` and `www.`, and replaces `:emoji:`, after it has rendered the
# Markdown. A backslash cannot prevent that, but a zero-width space can.
_GITHUB_AUTOLINK = re.compile(r"@|#(?=\d)|:(?=\S)|\bwww(?=\.)|\bGH(?=-\d)", re.IGNORECASE)

# The keys are verdicts, levels, and the states of suites and CI jobs.
_ICONS = {
    "pass": "✅",
    "passed": "✅",
    "fail": "❌",
    "failed": "❌",
    "incomplete": "⚠️",
    "plan": "📋",
    "pending": "⏳",
    "planned": "⏳",
    "running": "⏳",
    "waiting": "⏸️",
    "skipped": "⏭️",
    "error": "🔴",
    "warning": "🟡",
    "note": "🔵",
}


def render(report: Report, templates: Templates) -> str:
    view = View(report, templates.say, templates.rules)
    return render_template(templates, "report.md.j2", report=report, view=view)


def render_template(templates: Templates, name: str, /, **variables: object) -> str:
    """Render any Markdown template.

    Two variables have defaults, which the bot replaces. `room` is the most rows that a table may have, and
    `url(path, line)` returns the address of a line on GitHub.
    """
    defaults = {"icons": _ICONS, "room": sys.maxsize, "url": lambda path, line=None: None}
    return templates.render(name, escaped, FILTERS, **(defaults | variables))


def escaped(value: object) -> str:
    """Return a value as one line of Markdown in which only `code spans` keep their meaning."""
    if isinstance(value, Markup):
        return value
    text = one_line(value).replace("``", "` `")
    parts = []
    for index, part in enumerate(CODE_SPAN.split(text)):
        is_code = index % 2 == 1
        parts.append(_inline_code(part) if is_code else _escape_prose(part))
    return "".join(parts)


def _escape_prose(text: str) -> str:
    text = _MARKDOWN_SYNTAX.sub(r"\\\g<0>", text)
    text = html.escape(text, quote=False)
    return _GITHUB_AUTOLINK.sub(r"\g<0>&#8203;", text)


def _inline_code(text: object) -> Markup:
    # An unescaped `|` would end a table cell, even inside a code span.
    return Markup(code_span(one_line(text)).replace("|", "\\|"))


def _code_block(text: str, language: str = "text") -> Markup:
    text = printable(text).rstrip("\n")
    fence = backtick_fence(text, 3)
    return Markup(f"{fence}{language}\n{text}\n{fence}")


def _inside_html(text: object) -> Markup:
    """Escape text for the inside of a tag such as <summary>, where Markdown is not interpreted."""
    return Markup(_GITHUB_AUTOLINK.sub("\\g<0>\N{ZERO WIDTH SPACE}", html.escape(one_line(text), quote=False)))


def _link(text: object, url: str | None) -> Markup:
    if not url or not url.startswith(("https://", "http://")):
        return Markup(escaped(text))
    return Markup(f"[{escaped(text)}]({quote(url, safe=':/?#&=%+,;@')})")


FILTERS: Mapping[str, Callable[..., Any]] = {
    "code": _inline_code,
    "fence": _code_block,
    "html": _inside_html,
    "link": _link,
    "spans": format_line_ranges,
    "quoted": shlex.quote,
}

"""The report as GitHub's Markdown. Whatever a value holds, it stays text: no markup, no link and no mention."""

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
from checks.report.view import CODE_SPAN, UNPRINTABLE, View, one_line

_SPECIAL = re.compile(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])|^[-+=#](?=[-+=#\s])")
# GitHub finds mentions, references, links and emoji after rendering, where only an invisible character stops it.
_LIVE = re.compile(r"@|#(?=\d)|:(?=\S)|\bwww(?=\.)|\bGH(?=-\d)", re.IGNORECASE)
_ICONS = {
    **dict.fromkeys(("pass", "passed"), "✅"),
    **dict.fromkeys(("fail", "failed"), "❌"),
    **dict.fromkeys(("pending", "planned", "running"), "⏳"),
    **{"incomplete": "⚠️", "plan": "📋", "waiting": "⏸️", "skipped": "⏭️", "error": "🔴", "warning": "🟡", "note": "🔵"},
}


def render(report: Report, templates: Templates) -> str:
    return render_template(templates, "report.md.j2", report=report, view=View(report, templates.say, templates.rules))


def render_template(templates: Templates, name: str, /, **context: object) -> str:
    """`room` is the most rows that a table may have, and `url` gives the address of a line, where there is one."""
    usual = {"icons": _ICONS, "room": sys.maxsize, "url": lambda path, line=None: None}
    return templates.render(name, escaped, FILTERS, **(usual | context))


def escaped(value: object) -> str:
    """Text in which only `code` keeps its meaning."""
    if isinstance(value, Markup):
        return value
    parts = CODE_SPAN.split(one_line(value).replace("``", "` `"))
    return "".join(_code(part) if index % 2 else _plain(part) for index, part in enumerate(parts))


def _plain(text: str) -> str:
    text = _SPECIAL.sub(r"\\\g<0>", text).replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return _LIVE.sub(r"\g<0>&#8203;", text)


def _code(text: object) -> Markup:
    return Markup(code_span(one_line(text)).replace("|", "\\|"))  # a bare bar would end a table's cell


def _fence(text: str, info: str = "text") -> Markup:
    text = UNPRINTABLE.sub("\ufffd", text).rstrip("\n")
    return Markup(f"{backtick_fence(text, 3)}{info}\n{text}\n{backtick_fence(text, 3)}")


def _html(text: object) -> Markup:
    """For the inside of a tag such as <summary>, where Markdown is not read."""
    return Markup(_LIVE.sub("\\g<0>\u200b", html.escape(one_line(text), quote=False)))


def _link(text: object, url: str | None) -> Markup:
    if not url or not url.startswith(("https://", "http://")):
        return Markup(escaped(text))
    return Markup(f"[{escaped(text)}]({quote(url, safe=':/?#&=%+,;@')})")


FILTERS: Mapping[str, Callable[..., Any]] = {
    "code": _code,
    "fence": _fence,
    "html": _html,
    "link": _link,
    "spans": format_line_ranges,
    "quoted": shlex.quote,
}

"""Renders a CI status as the bot's comment, and in the formats of `checks status`."""

import sys
from collections.abc import Callable, Mapping

from checks.bot.ci.model import CiStatus
from checks.core.formats import Format
from checks.report import text
from checks.report.comments import Page
from checks.report.templates import Templates


def render_status_comment(renderer: Page, status: CiStatus, max_bytes: int) -> str:
    return renderer.render("status.md.j2", max_bytes, status=status, repository=renderer.repository_url)


def _render_text(status: CiStatus, templates: Templates) -> str:
    return templates.render("status.txt.j2", text.escaped, text.FILTERS, status=status)


def _render_json(status: CiStatus, templates: Templates) -> str:
    return status.model_dump_json(indent=2) + "\n"


def _render_markdown(status: CiStatus, templates: Templates) -> str:
    renderer = Page(templates, repository_url=None, head=status.head)
    return render_status_comment(renderer, status, max_bytes=sys.maxsize)


STATUS_RENDERERS: Mapping[Format, Callable[[CiStatus, Templates], str]] = {
    "text": _render_text,
    "json": _render_json,
    "markdown": _render_markdown,
}

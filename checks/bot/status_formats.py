"""A CI status, for whoever asked for it on a command line."""

import sys
from collections.abc import Callable, Mapping

from checks.bot.ci_status import Status
from checks.core.formats import Format
from checks.report import text
from checks.report.comments import Page
from checks.report.templates import Templates


def status_comment(page: Page, status: Status, limit: int) -> str:
    return page.fitted("status.md.j2", limit, status=status, repository=page.repository)


RENDERERS: Mapping[Format, Callable[[Status, Templates], str]] = {
    "text": lambda status, templates: templates.render("status.txt.j2", text.escaped, text.FILTERS, status=status),
    "json": lambda status, _: status.model_dump_json(indent=2) + "\n",
    "markdown": lambda status, templates: status_comment(Page(templates, None, status.head), status, sys.maxsize),
}

"""The bot's comments. One that is too long loses whole rows, and says how many."""

from collections.abc import Sequence
from dataclasses import dataclass
from urllib.parse import quote

from checks.core.errors import CannotCheck
from checks.core.report import Report
from checks.report.markdown import render_template
from checks.report.templates import Templates
from checks.report.view import View

_ROOMS = (100, 60, 40, 25, 15, 10, 5, 2, 1, 0)


@dataclass(frozen=True)
class Page:
    """The commit that a comment is about."""

    templates: Templates
    repository: str | None  # its address in a browser
    head: str

    def url(self, path: str, line: int | None = None) -> str | None:
        place = quote(path) + (f"?plain=1#L{line}" if line else "")
        return self.repository and f"{self.repository}/blob/{self.head}/{place}"

    def fitted(self, name: str, limit: int, **context: object) -> str:
        """`limit` is in bytes, which is the stricter of the ways in which GitHub counts."""
        for room in _ROOMS:
            text = render_template(self.templates, name, room=room, url=self.url, head=self.head, **context)
            if len(text.encode()) <= limit:
                return text
        raise CannotCheck(f"The template {name} gives more than GitHub takes.", "Cut its lists to `room` rows.")


def review(page: Page, report: Report, limit: int, newcomer: str | None = None, resolved: Sequence[object] = ()) -> str:
    view = View(report, page.templates.say, page.templates.rules)
    return page.fitted("review.md.j2", limit, report=report, view=view, newcomer=newcomer, resolved=resolved)


def coverage(page: Page, report: Report, limit: int) -> str:
    return page.fitted(
        "coverage.md.j2", limit, report=report, view=View(report, page.templates.say, page.templates.rules)
    )


def reply(templates: Templates, kind: str, **facts: object) -> str:
    return render_template(templates, "reply.md.j2", kind=kind, **facts)

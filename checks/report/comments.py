"""Renders the bot's comments as Markdown that fits GitHub's size limits."""

from collections.abc import Sequence
from dataclasses import dataclass
from urllib.parse import quote

from checks.core.errors import CannotCheck
from checks.core.report import Report
from checks.report.markdown import render_template
from checks.report.templates import Templates
from checks.report.view import View

_ROW_LIMITS = (100, 60, 40, 25, 15, 10, 5, 2, 1, 0)  # tried in this order, until the comment fits


@dataclass(frozen=True)
class Page:
    """Renders the comments about one commit."""

    templates: Templates
    repository_url: str | None
    """The repository's web page. If it is None, the comments have no links to files."""
    head: str
    """The SHA of the commit."""

    def render(self, template: str, max_bytes: int, **variables: object) -> str:
        """Render a template with as many rows in each table and list as will fit.

        The template reads the row limit as `room`. Cutting the finished text instead could leave a table or a code
        block open. GitHub counts characters for some limits and bytes for others, and bytes are the stricter measure.
        """
        for row_limit in _ROW_LIMITS:
            text = render_template(
                self.templates, template, room=row_limit, url=self.file_url, head=self.head, **variables
            )
            if len(text.encode()) <= max_bytes:
                return text
        raise CannotCheck(
            f"The template {template} produces a comment that is too long for GitHub.",
            "Limit each list in the template to `room` rows, as in `findings[:room]`.",
        )

    def file_url(self, path: str, line: int | None = None) -> str | None:
        """Return the address of a file, or of one of its lines, at this commit."""
        if not self.repository_url:
            return None
        url = f"{self.repository_url}/blob/{self.head}/{quote(path)}"
        if line:
            url += f"?plain=1#L{line}"  # without `plain=1`, GitHub renders a Markdown file and ignores the line
        return url


def review(
    renderer: Page,
    report: Report,
    max_bytes: int,
    newcomer: str | None = None,
    resolved: Sequence[object] = (),
) -> str:
    """Return the review comment.

    `newcomer` is the author's login, if this is their first pull request. `resolved` holds the earlier findings that
    are gone, each with a `path` and a `message`.
    """
    view = View(report, renderer.templates.say, renderer.templates.rules)
    return renderer.render("review.md.j2", max_bytes, report=report, view=view, newcomer=newcomer, resolved=resolved)


def render_coverage(renderer: Page, report: Report, max_bytes: int) -> str:
    """Return the coverage comment."""
    view = View(report, renderer.templates.say, renderer.templates.rules)
    return renderer.render("coverage.md.j2", max_bytes, report=report, view=view)


def render_reply(templates: Templates, kind: str, **variables: object) -> str:
    """Return one of the bot's short comments. reply.md.j2 lists the kinds and their variables."""
    return render_template(templates, "reply.md.j2", kind=kind, **variables)

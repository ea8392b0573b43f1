"""Renders a `Report` in each output format. The layout of the formats that people read is in `templates/`."""

from collections.abc import Callable, Mapping

from checks.core.formats import Format
from checks.core.report import Report
from checks.report import html, markdown, sarif, text
from checks.report.templates import Templates


def _render_json(report: Report, templates: Templates) -> str:
    return report.model_dump_json(indent=2) + "\n"


RENDERERS: Mapping[Format, Callable[[Report, Templates], str]] = {
    "text": text.render,
    "json": _render_json,
    "markdown": markdown.render,
    "html": html.render,
    "sarif": sarif.render,
}

"""Turns a `Report` into each of its formats."""

from collections.abc import Callable, Mapping

from checks.core.formats import Format
from checks.core.report import Report
from checks.report import html, markdown, sarif, text
from checks.report.templates import Templates

RENDERERS: Mapping[Format, Callable[[Report, Templates], str]] = {
    "text": text.render,
    "json": lambda report, _: report.model_dump_json(indent=2) + "\n",
    "markdown": markdown.render,
    "html": html.render,
    "sarif": sarif.render,
}

"""A CI status, for whoever asked for it on a command line."""

import sys
from collections.abc import Callable, Mapping

from checks.model.formats import Format
from checks.model.jobs import Status
from checks.report import comments, text
from checks.report.templates import Templates

RENDERERS: Mapping[Format, Callable[[Status, Templates], str]] = {
    "text": lambda status, templates: templates.render("status.txt.j2", text.escaped, text.FILTERS, status=status),
    "json": lambda status, _: status.model_dump_json(indent=2) + "\n",
    "markdown": lambda status, templates: comments.status(
        comments.Page(templates, None, status.head), status, sys.maxsize
    ),
}

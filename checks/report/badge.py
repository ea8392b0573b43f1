"""Renders a report's project coverage as an SVG badge, for a README."""

from checks.core.errors import CannotCheck
from checks.core.report import Report
from checks.report.templates import Templates

# The colour of the first entry whose percentage is reached.
_COLOURS = ((90, "#2e7d32"), (75, "#8d6e00"), (0, "#c62828"))


def render_badge(report: Report, templates: Templates) -> str:
    project = report.coverage.project if report.coverage else None
    if project is None or project.percent is None:
        raise CannotCheck(
            "The report has no project coverage, so there is no figure for a badge.",
            "Run with --all, or set `coverage.project = true` in the policy.",
        )
    if report.coverage and report.coverage.comparison == "partial-run":
        raise CannotCheck(
            "Not all tests ran, so the report's project coverage is too low for a badge.",
            "Run with --all, and without arguments for pytest.",
        )
    colour = next(colour for minimum, colour in _COLOURS if project.percent >= minimum)
    return templates.render("badge.svg.j2", percent=f"{int(project.percent)}%", colour=colour)

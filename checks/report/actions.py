"""Renders annotations and a job summary, which a GitHub Actions step can publish without a token."""

from checks.core.report import Finding, Report
from checks.report import comments, markdown
from checks.report.templates import Templates
from checks.report.text import terminal_safe
from checks.report.view import View, one_line

# These are GitHub's limits for one step.
_MAX_SUMMARY_BYTES = 1 << 20
_MAX_ANNOTATIONS_OF_A_LEVEL = 10

_MIN_SHORT_SUMMARY_BYTES = 1 << 16  # the shortened summary needs up to this much room


def annotations(report: Report, templates: Templates) -> str:
    """Return the workflow commands that make the runner annotate the errors and warnings."""
    findings = View(report, templates.say, templates.rules).findings
    commands = []
    for level in ("error", "warning"):
        findings_of_level = [finding for finding in findings if finding.level == level]
        commands += [_workflow_command(finding) for finding in findings_of_level[:_MAX_ANNOTATIONS_OF_A_LEVEL]]
    return "".join(commands)


def summary(report: Report, templates: Templates, bytes_used: int) -> str:
    """Return the Markdown for the job summary, shortened if the full report does not fit after `bytes_used`."""
    bytes_left = _MAX_SUMMARY_BYTES - bytes_used
    full_report = markdown.render(report, templates)
    if len(full_report.encode()) <= bytes_left:
        return full_report
    if bytes_left <= _MIN_SHORT_SUMMARY_BYTES:
        return ""
    page = comments.Page(templates, None, report.change.head if report.change else "")
    return comments.review(page, report, bytes_left)


def _workflow_command(finding: Finding) -> str:
    """Return a line such as `::error title=tests-failed,file=a.py,line=3::The message`."""
    values = {"title": finding.rule, "file": finding.path, "line": finding.line}
    properties = ",".join(f"{name}={_percent_encode(value, '%:,')}" for name, value in values.items() if value)
    message = f"{finding.message} {finding.fix}" if finding.fix else finding.message
    return f"::{finding.level} {properties}::{_percent_encode(message, '%')}\n"


def _percent_encode(value: object, special_characters: str) -> str:
    encodings = {ord(character): f"%{ord(character):02X}" for character in special_characters}
    return terminal_safe(one_line(value)).translate(encodings)

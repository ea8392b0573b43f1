"""What a step of GitHub Actions can show with no token: annotations and a summary."""

from checks.core.report import Finding, Report
from checks.report import comments, markdown
from checks.report.templates import Templates
from checks.report.text import terminal_safe
from checks.report.view import View, one_line

_SUMMARY_BYTES = 1 << 20
_MOST_OF_A_LEVEL = 10  # the runner shows no more


def annotations(report: Report, templates: Templates) -> str:
    findings = View(report, templates.say, templates.rules).findings
    return "".join(
        _command(finding)
        for level in ("error", "warning")
        for finding in [each for each in findings if each.level == level][:_MOST_OF_A_LEVEL]
    )


def summary(report: Report, templates: Templates, used: int) -> str:
    """`used` bytes of the step's summary are already taken."""
    whole, room = markdown.render(report, templates), _SUMMARY_BYTES - used
    if len(whole.encode()) <= room:
        return whole
    page = comments.Page(templates, None, report.change.head if report.change else "")
    return comments.review(page, report, room) if room > 1 << 16 else ""


def _command(finding: Finding) -> str:
    facts = {"title": finding.rule, "file": finding.path, "line": finding.line}
    properties = ",".join(f"{key}={_escaped(value, ':,')}" for key, value in facts.items() if value)
    return f"::{finding.level} {properties}::{_escaped(' '.join(filter(None, [finding.message, finding.fix])))}\n"


def _escaped(value: object, also: str = "") -> str:
    return terminal_safe(one_line(value)).translate({ord(sign): f"%{ord(sign):02X}" for sign in "%" + also})

"""Renders a report as one self-contained HTML page, in which the diff is coloured by coverage."""

from collections import defaultdict
from dataclasses import dataclass

from markupsafe import Markup, escape

from checks.core.report import File, FilePatch, FileScope, Finding, Report
from checks.report.templates import Templates
from checks.report.view import CODE_SPAN, View, printable


@dataclass(frozen=True)
class DiffRow:
    """One line of a diff on the page."""

    old: int | None
    """The line number in the old file, or None for an added line."""
    new: int | None
    sign: str
    """The diff prefix: a space, `+` or `-`."""
    text: str
    state: str
    """The CSS class of the line's coverage: `hit`, `partial`, `miss`, or empty if it is not a changed statement."""
    findings: list[Finding]


@dataclass(frozen=True)
class FilePanel:
    """The collapsible section of the page for one changed file."""

    file: File
    scope: FileScope
    patch: FilePatch | None
    hunks: list[list[DiffRow]]
    findings: list[Finding]
    """The findings in this file that are not on any line of its diff."""


def render(report: Report, templates: Templates) -> str:
    view = View(report, templates.say, templates.rules)
    findings_by_path = defaultdict(list)
    for finding in report.findings:
        if not view.rule(finding).coloured_in_diff:
            findings_by_path[finding.path].append(finding)
    patch_by_path = {patch.path: patch for patch in report.coverage.files} if report.coverage else {}

    panels = []
    for file, scope in zip(report.files, report.scope, strict=False):
        panels.append(_make_panel(file, scope, patch_by_path.get(file.path), findings_by_path[file.path]))
    return templates.render(
        "report.html.j2", None, {"prose": prose}, report=report, view=view, panels=panels, anchors=_anchors(panels)
    )


def _make_panel(file: File, scope: FileScope, patch: FilePatch | None, findings: list[Finding]) -> FilePanel:
    states = _coverage_states(patch) if patch else {}
    unplaced_findings = defaultdict(list)
    for finding in findings:
        unplaced_findings[finding.line].append(finding)

    hunks = []
    for hunk in scope.hunks or ():
        rows = []
        for old_number, new_number, text in hunk.numbered_lines():
            state, findings_on_line = "", []
            if new_number is not None:
                state = states.get(new_number, "")
                findings_on_line = unplaced_findings.pop(new_number, [])
            rows.append(DiffRow(old_number, new_number, text[0], printable(text[1:]), state, findings_on_line))
        hunks.append(rows)
    remaining_findings = [finding for finding in findings if finding.line in unplaced_findings]
    return FilePanel(file, scope, patch, hunks, remaining_findings)


def _coverage_states(patch: FilePatch) -> dict[int, str]:
    """Return the coverage of each changed line. Every line of a statement has the state of its first line."""
    states = {}
    for state, lines in (("hit", patch.hit), ("partial", patch.partial), ("miss", patch.missed)):
        states.update(dict.fromkeys(lines, state))
    for line, first_line in patch.continued.items():
        if first_line in states:
            states[line] = states[first_line]
    return states


def _anchors(panels: list[FilePanel]) -> dict[str, str]:
    """Return the element ID that the template gives to each `path`, and to each `path:line` that has findings."""
    anchors = {}
    for index, panel in enumerate(panels):
        anchors[panel.file.path] = f"f{index}"
        for rows in panel.hunks:
            for row in rows:
                if row.findings:
                    anchors[f"{panel.file.path}:{row.new}"] = f"f{index}-{row.new}"
    return anchors


def prose(text: str) -> Markup:
    """Return a sentence as HTML, with its `code spans` in <code> tags."""
    parts = []
    for index, part in enumerate(CODE_SPAN.split(printable(text))):
        is_code = index % 2 == 1
        parts.append(Markup("<code>%s</code>") % part if is_code else escape(part))
    return Markup().join(parts)

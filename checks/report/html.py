"""The report as one page with no script and no outside file, and the diff coloured by coverage."""

from collections import defaultdict
from dataclasses import dataclass

from markupsafe import Markup, escape

from checks.core.change import Hunk
from checks.core.report import File, FilePatch, FileScope, Finding, Report
from checks.report.templates import Templates
from checks.report.view import CODE_SPAN, UNPRINTABLE, View


@dataclass(frozen=True)
class Row:
    old: int | None
    new: int | None
    sign: str
    text: str
    state: str  # hit, partial, miss, or nothing
    findings: list[Finding]


@dataclass(frozen=True)
class Panel:
    file: File
    scope: FileScope
    patch: FilePatch | None
    hunks: list[list[Row]]
    findings: list[Finding]  # those that are on none of its rows


def render(report: Report, templates: Templates) -> str:
    view = View(report, templates.say, templates.rules)
    findings: dict[str | None, dict[int | None, list[Finding]]] = defaultdict(lambda: defaultdict(list))
    for finding in report.findings:
        if not templates.rules.of_stored_finding(finding.rule).coloured_in_diff:
            findings[finding.path][finding.line].append(finding)
    patches = {file.path: file for file in report.coverage.files} if report.coverage else {}
    panels, anchors = [], {}
    for index, (file, scope) in enumerate(zip(report.files, report.scope, strict=False)):
        patch, unplaced = patches.get(file.path), findings[file.path]
        states = _states(patch) if patch else {}
        hunks = [_rows(hunk, states, unplaced) for hunk in scope.hunks or ()]
        panels.append(Panel(file, scope, patch, hunks, [finding for each in unplaced.values() for finding in each]))
        anchors[file.path] = f"f{index}"
        anchors |= {f"{file.path}:{row.new}": f"f{index}-{row.new}" for rows in hunks for row in rows if row.findings}
    return templates.render(
        "report.html.j2", None, {"prose": prose}, report=report, view=view, panels=panels, anchors=anchors
    )


def _states(patch: FilePatch) -> dict[int, str]:
    states = (
        dict.fromkeys(patch.hit, "hit") | dict.fromkeys(patch.partial, "partial") | dict.fromkeys(patch.missed, "miss")
    )
    return states | {line: states[first] for line, first in patch.continued.items() if first in states}


def _rows(hunk: Hunk, states: dict[int, str], unplaced: dict[int | None, list[Finding]]) -> list[Row]:
    """Takes the findings that it places out of `unplaced`."""
    return [
        Row(
            old, new, line[0], UNPRINTABLE.sub("\ufffd", line[1:]), states.get(new or 0, ""), unplaced.pop(new or 0, [])
        )
        for old, new, line in hunk.numbered_lines()
    ]


def prose(text: str) -> Markup:
    parts = CODE_SPAN.split(UNPRINTABLE.sub("\ufffd", text))
    return Markup().join(
        Markup("<code>%s</code>") % part if index % 2 else escape(part) for index, part in enumerate(parts)
    )

"""Puts each finding on a changed line beside that line, once."""

import re

from checks.bot.comments import kind_of, marker
from checks.bot.github.payloads import ChangedFile, Comment
from checks.bot.pull_request_context import PullRequestContext
from checks.core.hashing import short_hash
from checks.core.report import Finding, Report
from checks.report import comments as render

_MOST_AT_ONCE = 20
_HUNK = re.compile(r"^@@ -\S+ \+(\d+)(?:,(\d+))? @@", re.MULTILINE)


def publish_inline(pr: PullRequestContext, report: Report) -> None:
    if not (wanted := _wanted(pr, report)):
        return
    api, path = pr.api, f"pulls/{pr.pull.number}"

    def posted() -> set[str | None]:
        return {kind_of(comment, pr.login) for comment in api.pages(Comment, f"{path}/comments")}

    if not (new := wanted.keys() - posted()):
        return
    # One comment outside GitHub's own hunks fails the whole review, and a large file or change has none.
    patches = {file.filename: file.patch for file in api.pages(ChangedFile, f"{path}/files")}
    placed = {kind: f for kind, f in wanted.items() if kind in new and _in_hunk(patches.get(f.path or "", ""), f.line)}
    comments = [
        {
            "path": finding.path,
            "line": finding.line,
            "side": "RIGHT",
            "body": marker(kind) + render.reply(pr.settings.templates, "inline", finding=finding),
        }
        for kind, finding in placed.items()
    ]
    if comments:
        body = render.reply(pr.settings.templates, "review", head=pr.pull.head.sha)
        review = {"commit_id": pr.pull.head.sha, "event": "COMMENT", "body": body, "comments": comments}
        api.write("POST", f"{path}/reviews", review, landed=lambda: not posted().isdisjoint(placed))


def _wanted(pr: PullRequestContext, report: Report) -> dict[str, Finding]:
    """By a kind that holds the line's text and not its number, so that a push which moves the line repeats nothing."""
    # Lines that no test ran are worth a thread only where they are why the check fails.
    rules = pr.settings.rules
    rules_with_findings = {finding.rule for finding in report.findings}
    added = {file.path: file.added_lines for file in pr.run_context.change.files} if report.change else {}
    found = {
        f"inline-{short_hash(finding.rule, finding.path, text.strip())}": finding
        for finding in report.findings
        if finding.level != "note" or rules[finding.rule].shown_inline_with in rules_with_findings
        if (text := added.get(finding.path or "", {}).get(finding.line or 0)) is not None
    }
    return dict(list(found.items())[:_MOST_AT_ONCE])


def _in_hunk(patch: str, line: int | None) -> bool:
    return any(0 <= (line or 0) - int(start) < int(count or 1) for start, count in _HUNK.findall(patch))

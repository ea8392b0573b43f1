"""Posts each finding that is on an added line as a review comment beside that line, and does so only once."""

import re
from itertools import islice

from checks.bot.comments import bot_comment_kind, make_marker
from checks.bot.github.errors import ignore_not_found
from checks.bot.github.payloads import Comment, PullRequestFile
from checks.bot.pull_request_context import PullRequestContext
from checks.core.hashing import short_hash
from checks.core.report import Finding, Report
from checks.report.comments import render_reply

_MAX_INLINE_COMMENTS = 20
# Matches `@@ -10,6 +12,8 @@`, the header of a hunk that covers 8 lines of the new file, starting at line 12.
_HUNK_HEADER = re.compile(r"^@@ -\S+ \+(?P<start>\d+)(?:,(?P<length>\d+))? @@", re.MULTILINE)


def publish_inline_comments(context: PullRequestContext, report: Report) -> None:
    """Post one review that holds a comment for each finding which has no inline comment yet."""
    findings = _findings_by_comment_kind(context, report)
    if not findings:
        return
    for kind in _remove_duplicates(context):
        findings.pop(kind, None)
    if not findings:
        return
    findings = _within_github_diff(context, findings)
    if not findings:
        return

    templates = context.settings.templates
    comments = []
    for kind, finding in findings.items():
        body = make_marker(kind) + render_reply(templates, "inline", finding=finding)
        comments.append({"path": finding.path, "line": finding.line, "side": "RIGHT", "body": body})
    review = {
        "commit_id": context.head_sha,
        "event": "COMMENT",
        "body": render_reply(templates, "review", head=context.head_sha),
        "comments": comments,
    }

    def was_applied() -> bool:
        return any(kind in findings for kind in _remove_duplicates(context))

    context.api.write("POST", f"pulls/{context.pull_request.number}/reviews", review, was_applied)
    _remove_duplicates(context)  # another run of the bot may have posted the same comments at the same moment


def inline_comment_kind(finding: Finding, line_text: str) -> str:
    """Return the kind in the marker of a finding's inline comment. It must stay the same in every release.

    It depends on the line's text and not on its number, so a push that moves the line does not repeat the comment.
    """
    return f"inline-{short_hash(finding.rule, finding.path, line_text.strip())}"


def _findings_by_comment_kind(context: PullRequestContext, report: Report) -> dict[str, Finding]:
    """Return the findings that deserve an inline comment."""
    if report.change is None:  # the change could not be read
        return {}
    if not any(finding.line for finding in report.findings):
        return {}
    added_lines_by_path = {file.path: file.added_lines for file in context.head_change.files}
    rules_with_findings = {finding.rule for finding in report.findings}

    findings = {}
    for finding in report.findings:
        # A note gets a comment only if it explains another finding, as uncovered lines explain too low a coverage.
        rule = context.settings.rules[finding.rule]
        if finding.level == "note" and rule.shown_inline_with not in rules_with_findings:
            continue
        added_lines = added_lines_by_path.get(finding.path or "", {})
        if finding.line is not None and finding.line in added_lines:
            findings[inline_comment_kind(finding, added_lines[finding.line])] = finding
    return dict(islice(findings.items(), _MAX_INLINE_COMMENTS))


def _remove_duplicates(context: PullRequestContext) -> set[str]:
    """Keep the oldest inline comment of each kind, and any that has a reply. Return the kinds."""
    comments = sorted(context.api.paginate(Comment, f"pulls/{context.number}/comments"), key=lambda item: item.id)
    answered_ids = {comment.in_reply_to_id for comment in comments}
    kinds = set()
    for comment in comments:
        kind = bot_comment_kind(comment, context.bot_login)
        if kind in kinds and comment.id not in answered_ids:
            with ignore_not_found():
                context.api.write("DELETE", f"pulls/comments/{comment.id}")
        elif kind:
            kinds.add(kind)
    return kinds


def _within_github_diff(context: PullRequestContext, findings: dict[str, Finding]) -> dict[str, Finding]:
    """Return the findings whose lines appear in GitHub's own diff of the pull request.

    GitHub rejects a whole review if one comment is outside its diff, and it has no diff for a large file or change.
    """
    files = context.api.paginate(PullRequestFile, f"pulls/{context.pull_request.number}/files")
    patches = {file.filename: file.patch for file in files}
    kept = {}
    for kind, finding in findings.items():
        if finding.path and finding.line and _patch_shows_line(patches.get(finding.path, ""), finding.line):
            kept[kind] = finding
    return kept


def _patch_shows_line(patch: str, line: int) -> bool:
    for hunk in _HUNK_HEADER.finditer(patch):
        start = int(hunk["start"])
        length = int(hunk["length"] or 1)
        if start <= line < start + length:
            return True
    return False

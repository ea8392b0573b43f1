"""Judges the same files that CI tested, which are the pull request merged into its base branch.

The bot makes that merge again by itself. From the reports it takes only which commit of the base branch was used.
GitHub shows comments and annotations on the pull request's own head, so line numbers are converted back at the end.
"""

import re
from collections.abc import Sequence
from functools import cache

from checks.bot.commit_context import CommitContext
from checks.context import RunContext
from checks.core.errors import CannotCheck
from checks.core.report import FilePatch, Report
from checks.git.repository import Repository

_COMMIT_HASH = re.compile(r"[0-9a-f]{40,64}")
# Matches `@@ -10,2 +12 @@`, in which 2 lines from line 10 of the old file became one line at line 12 of the new one.
_HUNK_HEADER = re.compile(rb"^@@ -(\d+)(?:,(\d+))? \+(\d+)(?:,(\d+))? @@", re.MULTILINE)


def select_tested_files(context: CommitContext, reports: Sequence[Report]) -> tuple[RunContext, list[Report]]:
    """Check out what the jobs tested. Return its context, and the reports that are about those very files."""
    current = context.run_context  # without a report, this is what the jobs are about to test
    if not reports:
        return current, []
    base = _merged_into(context, reports[0])
    reports = [report for report in reports if _merged_into(context, report) == base]
    is_current_merged = current.change.head != context.head_sha
    if base == (context.base_sha if is_current_merged else None):
        return current, reports
    if base is None:
        return context.read_head(), reports
    if not _is_on_base_branch(context, base):
        return current, []
    tested = context.read_merge(base)
    if tested is None:
        raise CannotCheck(
            f"The change has conflicts with {base:.7} of the base branch.", "Merge that branch, and push."
        )
    return tested, reports


def with_lines_of_head(context: CommitContext, report: Report) -> Report:
    """Return a report about the merge as one about the head. A line that only the base branch has gets no number."""
    if report.change is None or report.change.head == context.head_sha:
        return report
    merge = report.change.head

    @cache
    def hunks_of(path: str) -> list[tuple[int, int, int]]:
        return _read_hunks(context.clone.head_tree, merge, context.head_sha, path)

    def head_line(path: str | None, line: int | None) -> int | None:
        return _new_line_number(hunks_of(path), line) if path and line else None

    def converted_file(file: FilePatch) -> FilePatch:
        lists = {
            name: [head_line(file.path, line) for line in vars(file)[name]] for name in ("missed", "partial", "hit")
        }
        return file.model_copy(update={name: list(filter(None, lines)) for name, lines in lists.items()})

    changes: dict[str, object] = {
        "change": report.change.model_copy(update={"head": context.head_sha, "merged_head": None}),
        "findings": [item.model_copy(update={"line": head_line(item.path, item.line)}) for item in report.findings],
        "differences": [
            item.model_copy(update={"line": head_line(item.path, item.line) or item.line})
            for item in report.differences
        ],
    }
    if report.coverage:
        files = [converted_file(file) for file in report.coverage.files]
        changes["coverage"] = report.coverage.model_copy(update={"files": files})
    return report.model_copy(update=changes)


def _merged_into(context: CommitContext, report: Report) -> str | None:
    """Return the commit into which the job merged the head, or None if it tested just the head's own files."""
    assert report.change is not None
    if report.change.head == context.head_sha or report.change.merge_base == context.merge_base:
        return None
    return report.change.merge_base or ""


def _is_on_base_branch(context: CommitContext, commit: str) -> bool:
    if not _COMMIT_HASH.fullmatch(commit):
        return False
    # Asking git about an unknown commit would make this partial clone try to fetch it.
    return commit in context.clone.head_tree.run("rev-list", context.base_sha, f"^{context.head_sha}").decode().split()


def _read_hunks(repository: Repository, old: str, new: str, path: str) -> list[tuple[int, int, int]]:
    """Return for each hunk its first old line, and its numbers of old and of new lines."""
    diff = repository.run("--literal-pathspecs", "diff-tree", "-r", "--patch", "--unified=0", old, new, "--", path)
    hunks = []
    for old_start, old_count, _, new_count in _HUNK_HEADER.findall(diff):
        removed = int(old_count or 1)
        # A hunk that removes nothing names the line before it.
        hunks.append((int(old_start) + (removed == 0), removed, int(new_count or 1)))
    return hunks


def _new_line_number(hunks: Sequence[tuple[int, int, int]], line: int) -> int | None:
    shift = 0
    for start, removed, added in hunks:
        if start <= line < start + removed:
            return None
        if start <= line:
            shift += added - removed
    return line + shift

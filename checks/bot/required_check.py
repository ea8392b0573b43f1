"""Publishes the required check: as a check run of an App, and otherwise as a commit status.

A check run made with the token of Actions lands in the suite of some workflow run on that commit, and stops counting
when that workflow runs again. So that token makes one only to carry the annotations.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from checks.bot.github.client import GitHubRefused
from checks.bot.github.payloads import CheckRun, CommitStatus, PullRequestPayload
from checks.bot.jobs import OURS, Ci, is_ours
from checks.bot.pull_request_context import PullRequestContext
from checks.core.hashing import short_hash
from checks.core.report import Finding, Report
from checks.core.workflow_names import ACTIONS_LOGIN, FINDINGS_CHECK, REQUIRED_CHECK
from checks.report.view import View, one_line

SUMMARY_LIMIT = 65_535
_MOST_ANNOTATIONS = 50  # in one request. A second would append, and so could not be safely repeated
_MOST_CHARACTERS = 140  # of a status
_LEVELS = {"error": "failure", "warning": "warning", "note": "notice"}


@dataclass(frozen=True)
class _Verdict:
    state: str  # as a commit status has it
    title: str


def publish_verdict(pr: PullRequestContext, ci: Ci, report: Report, summary: str) -> None:
    view = View(report, pr.settings.say, pr.settings.rules)
    state = {"pass": "success", "pending": "pending"}.get(view.verdict, "failure")
    verdict = _Verdict(state, f"{view.say(f'verdict.{view.verdict}')}: {view.headline}")
    statuses = [status for status in ci.statuses if status.context == REQUIRED_CHECK]
    is_app = pr.login.endswith("[bot]") and pr.login != ACTIONS_LOGIN
    if is_app and not any(_is_by_us(pr, status) for status in statuses):
        with _unless_forbidden():
            return _check_run(pr, ci, REQUIRED_CHECK, verdict, report, summary)
    _status(pr, statuses[-1] if statuses else None, verdict)
    if pr.login == ACTIONS_LOGIN and (_placed(report) or any(each.name == FINDINGS_CHECK for each in ci.checks)):
        with _unless_forbidden():
            _check_run(pr, ci, FINDINGS_CHECK, _Verdict("neutral", verdict.title), report, summary)
    return None


@contextmanager
def _unless_forbidden() -> Iterator[None]:
    try:
        yield
    except GitHubRefused as error:
        if error.status != 403:
            raise


def _placed(report: Report) -> list[Finding]:
    files = {file.path for file in report.files if file.status != "deleted"}
    return [finding for finding in report.findings if finding.path and (finding.line or finding.path in files)]


def _yields_to(pr: PullRequestContext, other: str, other_passed: bool, verdict: _Verdict) -> bool:
    """A check belongs to a commit, and two pull requests may share one. The pass of one must not cover the other."""
    if not other.isdigit() or int(other) == pr.pull.number or (other_passed and verdict.state != "success"):
        return False
    rival = pr.api.find(PullRequestPayload, f"pulls/{other}")
    return bool(rival and rival.state == "open" and rival.head.sha == pr.pull.head.sha)


def _check_run(pr: PullRequestContext, ci: Ci, name: str, verdict: _Verdict, report: Report, summary: str) -> None:
    pull, api, done = pr.pull, pr.api, verdict.state != "pending"
    annotations = [_annotation(finding) for finding in _placed(report)[:_MOST_ANNOTATIONS]] if done else []
    mark = f"{OURS}{pull.number}:{short_hash(verdict, summary, annotations)}"
    # GitHub goes by the newest of a name, so one that a pull request's own workflow made is simply outdone.
    named = [check for check in ci.checks if check.name == name]
    newest, ours = named[-1] if named else None, next(filter(is_ours, reversed(named)), None)
    owner = (ours.external_id or "").split(":")[1] if ours else ""
    if (newest and newest.external_id == mark) or (
        ours and _yields_to(pr, owner, ours.conclusion == "success", verdict)
    ):
        return
    body = {
        "name": name,
        "external_id": mark,
        "details_url": pull.html_url,
        **({"status": "completed", "conclusion": verdict.state} if done else {"status": "in_progress"}),
        "output": {"title": verdict.title, "summary": summary, "annotations": annotations},
    }

    def landed() -> bool:
        path = f"commits/{pull.head.sha}/check-runs"
        same = api.pages(CheckRun, path, "check_runs", check_name=name, filter="all")
        return any(check.external_id == mark and check.id >= (newest.id if newest else 0) for check in same)

    # A completed run can be neither reopened nor rid of its annotations, so a new one takes its place.
    if newest and newest is ours and owner == str(pull.number) and newest.status != "completed":
        api.write("PATCH", f"check-runs/{newest.id}", body, landed)
    else:
        api.write("POST", "check-runs", {**body, "head_sha": pull.head.sha}, landed)


def _annotation(finding: Finding) -> dict[str, Any]:
    return {
        "path": finding.path,
        "start_line": finding.line or 1,
        "end_line": finding.line or 1,
        "annotation_level": _LEVELS[finding.level],
        "title": finding.rule,
        "message": one_line(f"{finding.message[:2000]} {finding.fix or ''}"),
    }


def _is_by_us(pr: PullRequestContext, status: CommitStatus) -> bool:
    return status.creator is not None and status.creator.login == pr.login


def _status(pr: PullRequestContext, newest: CommitStatus | None, verdict: _Verdict) -> None:
    pull = pr.pull
    body = {"state": verdict.state, "description": verdict.title[:_MOST_CHARACTERS], "target_url": pull.html_url}
    if newest and (
        newest.model_dump(include=set(body)) == body
        or _yields_to(pr, (newest.target_url or "").rpartition("/")[2], newest.state == "success", verdict)
    ):
        return
    pr.api.write("POST", f"statuses/{pull.head.sha}", {**body, "context": REQUIRED_CHECK})

"""Publishes the required check: as a check run of an App, and otherwise as a commit status.

A check run made with the token of Actions lands in the suite of some workflow run on that commit, and stops counting
when that workflow runs again. So that token makes one only to carry the annotations.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from checks.github.client import Refused
from checks.github.jobs import OURS, Ci, is_ours
from checks.github.payloads import CheckRun, CommitStatus, Pull
from checks.github.visit import Visit
from checks.model.conventions import ACTIONS_LOGIN, CHECK, FINDINGS_CHECK
from checks.model.memory import digest
from checks.model.report import Finding, Report
from checks.report.view import View, one_line

SUMMARY_LIMIT = 65_535
_MOST_ANNOTATIONS = 50  # in one request. A second would append, and so could not be safely repeated
_MOST_CHARACTERS = 140  # of a status
_LEVELS = {"error": "failure", "warning": "warning", "note": "notice"}


@dataclass(frozen=True)
class _Verdict:
    state: str  # as a commit status has it
    title: str


def publish_verdict(visit: Visit, ci: Ci, report: Report, summary: str) -> None:
    view = View(report, visit.settings.say)
    state = {"pass": "success", "pending": "pending"}.get(view.verdict, "failure")
    verdict = _Verdict(state, f"{view.say(f'verdict.{view.verdict}')}: {view.headline}")
    statuses = [status for status in ci.statuses if status.context == CHECK]
    is_app = visit.login.endswith("[bot]") and visit.login != ACTIONS_LOGIN
    if is_app and not any(_is_by_us(visit, status) for status in statuses):
        with _unless_forbidden():
            return _check_run(visit, ci, CHECK, verdict, report, summary)
    _status(visit, statuses[-1] if statuses else None, verdict)
    if visit.login == ACTIONS_LOGIN and (_placed(report) or any(each.name == FINDINGS_CHECK for each in ci.checks)):
        with _unless_forbidden():
            _check_run(visit, ci, FINDINGS_CHECK, _Verdict("neutral", verdict.title), report, summary)
    return None


@contextmanager
def _unless_forbidden() -> Iterator[None]:
    try:
        yield
    except Refused as error:
        if error.status != 403:
            raise


def _placed(report: Report) -> list[Finding]:
    files = {file.path for file in report.files if file.status != "deleted"}
    return [finding for finding in report.findings if finding.path and (finding.line or finding.path in files)]


def _yields_to(visit: Visit, other: str, other_passed: bool, verdict: _Verdict) -> bool:
    """A check belongs to a commit, and two pull requests may share one. The pass of one must not cover the other."""
    if not other.isdigit() or int(other) == visit.pull.number or (other_passed and verdict.state != "success"):
        return False
    rival = visit.api.find(Pull, f"pulls/{other}")
    return bool(rival and rival.state == "open" and rival.head.sha == visit.pull.head.sha)


def _check_run(visit: Visit, ci: Ci, name: str, verdict: _Verdict, report: Report, summary: str) -> None:
    pull, api, done = visit.pull, visit.api, verdict.state != "pending"
    annotations = [_annotation(finding) for finding in _placed(report)[:_MOST_ANNOTATIONS]] if done else []
    mark = f"{OURS}{pull.number}:{digest(verdict, summary, annotations)}"
    # GitHub goes by the newest of a name, so one that a pull request's own workflow made is simply outdone.
    named = [check for check in ci.checks if check.name == name]
    newest, ours = named[-1] if named else None, next(filter(is_ours, reversed(named)), None)
    owner = (ours.external_id or "").split(":")[1] if ours else ""
    if (newest and newest.external_id == mark) or (
        ours and _yields_to(visit, owner, ours.conclusion == "success", verdict)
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


def _is_by_us(visit: Visit, status: CommitStatus) -> bool:
    return status.creator is not None and status.creator.login == visit.login


def _status(visit: Visit, newest: CommitStatus | None, verdict: _Verdict) -> None:
    pull = visit.pull
    body = {"state": verdict.state, "description": verdict.title[:_MOST_CHARACTERS], "target_url": pull.html_url}
    if newest and (
        newest.model_dump(include=set(body)) == body
        or _yields_to(visit, (newest.target_url or "").rpartition("/")[2], newest.state == "success", verdict)
    ):
        return
    visit.api.write("POST", f"statuses/{pull.head.sha}", {**body, "context": CHECK})

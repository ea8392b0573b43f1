"""Publishes the required check: as a check run with annotations, or as a status where the token can make none."""

from dataclasses import dataclass
from typing import Any

from checks.github.client import Refused
from checks.github.jobs import OURS, Ci
from checks.github.payloads import CheckRun, CommitStatus, Pull
from checks.github.visit import Visit
from checks.model.conventions import CHECK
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
    # Only an App or Actions may make check runs.
    if visit.login.endswith("[bot]") and not any(_is_by_us(visit, status) for status in statuses):
        try:
            return _check_run(visit, ci, verdict, report, summary)
        except Refused as error:
            if error.status != 403:
                raise
    return _status(visit, statuses[-1] if statuses else None, verdict)


def _yields_to(visit: Visit, other: str, other_passed: bool, verdict: _Verdict) -> bool:
    """A check belongs to a commit, and two pull requests may share one. The pass of one must not cover the other."""
    if not other.isdigit() or int(other) == visit.pull.number or (other_passed and verdict.state != "success"):
        return False
    rival = visit.api.find(Pull, f"pulls/{other}")
    return bool(rival and rival.state == "open" and rival.head.sha == visit.pull.head.sha)


def _check_run(visit: Visit, ci: Ci, verdict: _Verdict, report: Report, summary: str) -> None:
    pull, api, done = visit.pull, visit.api, verdict.state != "pending"
    files = {file.path for file in report.files if file.status != "deleted"}
    placed = [finding for finding in report.findings if finding.path and (finding.line or finding.path in files)]
    annotations = [_annotation(finding) for finding in placed[:_MOST_ANNOTATIONS]] if done else []
    mark = f"{OURS}{pull.number}:{digest(verdict, summary, annotations)}"
    # GitHub goes by the newest of a name, so one that a pull request's own workflow made is simply outdone.
    newest = next((check for check in reversed(ci.checks) if check.name == CHECK), None)
    external = (newest.external_id or "") if newest else ""
    owner = external.removeprefix(OURS).partition(":")[0] if external.startswith(OURS) else ""
    if external == mark or (newest and _yields_to(visit, owner, newest.conclusion == "success", verdict)):
        return
    body = {
        "name": CHECK,
        "external_id": mark,
        "details_url": pull.html_url,
        **({"status": "completed", "conclusion": verdict.state} if done else {"status": "in_progress"}),
        "output": {"title": verdict.title, "summary": summary, "annotations": annotations},
    }

    def landed() -> bool:
        path = f"commits/{pull.head.sha}/check-runs"
        same = api.pages(CheckRun, path, "check_runs", check_name=CHECK, filter="all")
        return any(check.external_id == mark and check.id >= (newest.id if newest else 0) for check in same)

    # A completed run can be neither reopened nor rid of its annotations, so a new one takes its place.
    if newest and owner == str(pull.number) and newest.status != "completed":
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

"""Publishes the verdict as the status check that a branch requires.

A GitHub App publishes it as a check run, with the findings as annotations. Any other token publishes a commit status.
A personal token cannot create check runs. The token of GitHub Actions can, but GitHub files such a check run under
some workflow run of that commit, and stops counting it when that workflow runs again. So that token creates a check
run only to carry the annotations, under a name that nothing requires.
"""

from dataclasses import dataclass
from http import HTTPStatus
from typing import Any, Literal

from checks.bot.ci.jobs import BOT_EXTERNAL_ID_PREFIX, CommitChecks, is_created_by_bot
from checks.bot.github.errors import ignore_statuses
from checks.bot.github.payloads import BOT_LOGIN_SUFFIX, CheckRun, CommitStatus, PullRequestPayload
from checks.bot.pull_request_context import PullRequestContext
from checks.core.hashing import short_hash
from checks.core.report import Finding, Report
from checks.core.workflow_names import ACTIONS_LOGIN, FINDINGS_CHECK, REQUIRED_CHECK
from checks.report.view import View, one_line

MAX_SUMMARY_BYTES = 65_535  # GitHub's limit for the summary of a check run
_MAX_STATUS_DESCRIPTION_LENGTH = 140  # GitHub's limit
# GitHub's limit for one request. Further requests append to the annotations, so they could not be retried safely.
_MAX_ANNOTATIONS = 50
_MAX_ANNOTATION_MESSAGE_LENGTH = 2000
_ANNOTATION_LEVELS = {"error": "failure", "warning": "warning", "note": "notice"}

_CheckState = Literal["success", "failure", "pending", "neutral"]


@dataclass(frozen=True)
class _CheckContent:
    """What a check shows. A commit status can show only the state and the title."""

    state: _CheckState
    title: str
    summary: str
    annotations: list[dict[str, Any]]


def publish_verdict(context: PullRequestContext, checks: CommitChecks, report: Report, summary: str) -> None:
    """Make the required check show the report's verdict. `summary` is the Markdown for a check run's page."""
    view = View(report, context.settings.say, context.settings.rules)
    verdict_name = view.say(f"verdict.{view.verdict}")
    title = f"{verdict_name}: {view.headline}"
    content = _CheckContent(_check_state(view.verdict), title, summary, _make_annotations(report))

    statuses = [status for status in checks.statuses if status.context == REQUIRED_CHECK]
    is_actions = context.bot_login == ACTIONS_LOGIN
    is_app = context.bot_login.endswith(BOT_LOGIN_SUFFIX) and not is_actions
    # A commit status cannot be deleted. So once the bot has set one, it has to keep that one up to date.
    has_set_status = any(status.creator and status.creator.login == context.bot_login for status in statuses)
    if is_app and not has_set_status:
        with ignore_statuses(HTTPStatus.FORBIDDEN):  # an App without the Checks permission sets a commit status
            _publish_check_run(context, checks, REQUIRED_CHECK, content)
            return

    _publish_commit_status(context, statuses[-1] if statuses else None, content)
    has_earlier_annotations = any(check_run.name == FINDINGS_CHECK for check_run in checks.check_runs)
    if is_actions and (content.annotations or has_earlier_annotations):
        with ignore_statuses(HTTPStatus.FORBIDDEN):
            neutral_content = _CheckContent("neutral", title, summary, content.annotations)
            _publish_check_run(context, checks, FINDINGS_CHECK, neutral_content)


def _check_state(verdict: str) -> _CheckState:
    if verdict == "pass":
        return "success"
    if verdict == "pending":
        return "pending"
    return "failure"  # this includes `incomplete`, because what was not checked must not be merged


def _make_annotations(report: Report) -> list[dict[str, Any]]:
    """Return an annotation for each finding that is about a line, or about a file that the change adds or edits."""
    changed_paths = {file.path for file in report.files if file.status != "deleted"}
    annotations = []
    for finding in report.findings:
        if finding.path and (finding.line or finding.path in changed_paths):
            annotations.append(_make_annotation(finding))
    return annotations[:_MAX_ANNOTATIONS]


def _make_annotation(finding: Finding) -> dict[str, Any]:
    return {
        "path": finding.path,
        "start_line": finding.line or 1,
        "end_line": finding.line or 1,
        "annotation_level": _ANNOTATION_LEVELS[finding.level],
        "title": finding.rule,
        "message": one_line(f"{finding.message[:_MAX_ANNOTATION_MESSAGE_LENGTH]} {finding.fix or ''}"),
    }


def _publish_commit_status(context: PullRequestContext, current: CommitStatus | None, content: _CheckContent) -> None:
    fields = {
        "state": content.state,
        "description": content.title[:_MAX_STATUS_DESCRIPTION_LENGTH],
        "target_url": context.pull_request.html_url,
    }
    if current:
        if current.model_dump(include=set(fields)) == fields:
            return
        published_for = (current.target_url or "").rpartition("/")[2]  # the URL ends with a pull request's number
        if _must_keep_other_verdict(context, published_for, current.state, content.state):
            return
    context.api.write("POST", f"statuses/{context.head_sha}", {**fields, "context": REQUIRED_CHECK})


def _publish_check_run(context: PullRequestContext, checks: CommitChecks, name: str, content: _CheckContent) -> None:
    body = _check_run_body(context, name, content)
    external_id = body["external_id"]

    # GitHub counts only the latest check run of a name. If a pull request's own workflow has created one with the
    # bot's name, the bot overrides it by creating a newer one.
    same_name = [check_run for check_run in checks.check_runs if check_run.name == name]
    latest = same_name[-1] if same_name else None
    if latest and latest.external_id == external_id:
        return
    by_bot = [check_run for check_run in same_name if is_created_by_bot(check_run)]
    if by_bot and _must_keep_other_verdict(context, _published_for(by_bot[-1]), by_bot[-1].conclusion, content.state):
        return

    def was_applied() -> bool:
        path = f"commits/{context.head_sha}/check-runs"
        for check_run in context.api.paginate(CheckRun, path, "check_runs", check_name=name, filter="all"):
            if check_run.external_id == external_id and (latest is None or check_run.id >= latest.id):
                return True
        return False

    if latest and _can_update(latest, context.pull_request.number):
        context.api.write("PATCH", f"check-runs/{latest.id}", body, was_applied)
    else:
        context.api.write("POST", "check-runs", {**body, "head_sha": context.head_sha}, was_applied)


def _check_run_body(context: PullRequestContext, name: str, content: _CheckContent) -> dict[str, Any]:
    """Return the request for a check run.

    Its `external_id` is `checks:NUMBER:HASH`. The number tells which pull request the verdict is about, and the hash
    tells whether the published content is still current.
    """
    if content.state == "pending":
        progress = {"status": "in_progress"}
        annotations = []  # an update appends annotations, so they are sent only once, with the final verdict
    else:
        progress = {"status": "completed", "conclusion": content.state}
        annotations = content.annotations
    content_hash = short_hash(content.state, content.title, content.summary, annotations)
    return {
        "name": name,
        "external_id": f"{BOT_EXTERNAL_ID_PREFIX}{context.pull_request.number}:{content_hash}",
        "details_url": context.pull_request.html_url,
        **progress,
        "output": {"title": content.title, "summary": content.summary, "annotations": annotations},
    }


def _published_for(bot_check_run: CheckRun) -> str:
    """Return the pull request's number from the `external_id` of one of the bot's check runs."""
    number_and_hash = (bot_check_run.external_id or "").removeprefix(BOT_EXTERNAL_ID_PREFIX)
    return number_and_hash.partition(":")[0]


def _can_update(check_run: CheckRun, number: int) -> bool:
    """A completed check run cannot be reopened or lose its annotations, so only an unfinished one is updated."""
    is_for_this_pull_request = is_created_by_bot(check_run) and _published_for(check_run) == str(number)
    return is_for_this_pull_request and check_run.status != "completed"


def _must_keep_other_verdict(
    context: PullRequestContext, published_for: str, published_state: str | None, new_state: _CheckState
) -> bool:
    """Return whether the check shows the verdict on another open pull request, and has to go on showing it.

    A check belongs to a commit, and two pull requests can have the same head commit. If one of them passes, that must
    not hide that the other does not. `published_for` is the number that the published check names.
    """
    if not published_for.isdigit() or int(published_for) == context.pull_request.number:
        return False
    if published_state == "success" and new_state != "success":
        return False
    other = context.api.get_or_none(PullRequestPayload, f"pulls/{published_for}")
    return other is not None and other.state == "open" and other.head.sha == context.head_sha

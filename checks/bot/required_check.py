"""Publishes the verdict as the status check that a branch requires.

A GitHub App publishes it as a check run, with the findings as annotations. Any other token publishes a commit status.
A personal token cannot create check runs. The token of GitHub Actions can, but GitHub files such a check run under
some workflow run of that commit, and stops counting it when that workflow runs again. So that token creates a check
run only to carry the annotations, under a name that nothing requires.

A check belongs to a commit, and several pull requests can have the same head commit. The pass of one must not hide the
failure of another. So a check lists the pull requests that it stands for: first the one whose verdict it shows, and
then any others that do not pass.
"""

from dataclasses import dataclass, replace
from http import HTTPStatus
from typing import Any, Literal

from checks.bot.ci.jobs import BOT_EXTERNAL_ID_PREFIX, CommitChecks, is_created_by_bot
from checks.bot.commit_context import CommitContext
from checks.bot.github.client import GitHubApi
from checks.bot.github.errors import ignore_statuses
from checks.bot.github.payloads import BOT_LOGIN_SUFFIX, CheckRun, CommitStatus, PullRequestPayload
from checks.core.hashing import short_hash
from checks.core.report import Finding, Report
from checks.core.workflow_names import ACTIONS_LOGIN, FINDINGS_CHECK, REQUIRED_CHECK
from checks.report.view import View, one_line

MAX_SUMMARY_BYTES = 65_535  # GitHub's limit for the summary of a check run
_MAX_STATUS_DESCRIPTION_LENGTH = 140  # GitHub's limit
# GitHub's limit for one request. Further requests append to the annotations, so they could not be retried safely.
_MAX_ANNOTATIONS = 50
_MAX_ANNOTATION_MESSAGE_LENGTH = 2000
_OTHERS_FRAGMENT = "#also="  # in the URL of a commit status, this precedes the other pull requests' numbers
_ANNOTATION_LEVELS = {"error": "failure", "warning": "warning", "note": "notice"}

_CheckState = Literal["success", "failure", "pending", "neutral"]


@dataclass(frozen=True)
class _CheckContent:
    """What a check shows. A commit status can show only the state and the title."""

    state: _CheckState
    title: str
    summary: str
    annotations: list[dict[str, Any]]
    pull_requests: list[int]
    """The number of the pull request that this content is about, and then those of the others that do not pass."""


def publish_verdict(context: CommitContext, checks: CommitChecks, report: Report, summary: str) -> None:
    """Make the required check show the report's verdict. `summary` is the Markdown for a check run's page."""
    view = View(report, context.settings.say, context.settings.rules)
    verdict_name = view.say(f"verdict.{view.verdict}")
    title = f"{verdict_name}: {view.headline}"
    annotations = _make_annotations(report)
    content = _CheckContent(_check_state(view.verdict), title, summary, annotations, [context.number])

    statuses = [status for status in checks.statuses if status.context == REQUIRED_CHECK]
    is_actions = context.bot_login == ACTIONS_LOGIN
    is_app = context.bot_login.endswith(BOT_LOGIN_SUFFIX) and not is_actions
    api = context.api
    if is_app:
        with ignore_statuses(HTTPStatus.FORBIDDEN):  # an App without the Checks permission sets a commit status
            _publish_check_run(context, checks, REQUIRED_CHECK, content)
            # A commit status cannot be deleted, and GitHub requires it as well. So one that the bot has set, perhaps
            # before it became an App, has to be kept up to date.
            if not any(map(_pull_requests_of_status, statuses)):
                return
            api = context.session.account.workflow_token_api(api.repository) or api

    _publish_commit_status(context, api, statuses[-1] if statuses else None, content)
    has_earlier_annotations = any(check_run.name == FINDINGS_CHECK for check_run in checks.check_runs)
    if is_actions and (content.annotations or has_earlier_annotations):
        with ignore_statuses(HTTPStatus.FORBIDDEN):
            _publish_check_run(context, checks, FINDINGS_CHECK, replace(content, state="neutral"))


def has_published_pass(context: CommitContext, checks: CommitChecks) -> bool:
    """Return whether the bot's latest verdict on this commit is a pass for this pull request."""
    check_runs = [item for item in checks.check_runs if item.name == REQUIRED_CHECK and is_created_by_bot(item)]
    if check_runs:
        return check_runs[-1].conclusion == "success" and _pull_requests_of_check_run(check_runs[-1]) == [
            context.number
        ]
    statuses = [status for status in checks.statuses if status.context == REQUIRED_CHECK]
    return (
        bool(statuses)
        and statuses[-1].state == "success"
        and _pull_requests_of_status(statuses[-1]) == [context.number]
    )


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


def _publish_commit_status(
    context: CommitContext, api: GitHubApi, current: CommitStatus | None, content: _CheckContent
) -> None:
    if current:
        listed = _pull_requests_of_status(current)
        combined = _combine_with_other_pull_requests(context, content, listed, current.state)
        if combined is None:
            return
        content = combined
    fields = {
        "state": content.state,
        "description": content.title[:_MAX_STATUS_DESCRIPTION_LENGTH],
        "target_url": _pull_request_url(context, content),
    }
    if current is None or current.model_dump(include=set(fields)) != fields:
        api.write("POST", f"statuses/{context.head_sha}", {**fields, "context": REQUIRED_CHECK})


def _publish_check_run(context: CommitContext, checks: CommitChecks, name: str, content: _CheckContent) -> None:
    same_name = [check_run for check_run in checks.check_runs if check_run.name == name]
    by_bot = [check_run for check_run in same_name if is_created_by_bot(check_run)]
    if by_bot:
        listed = _pull_requests_of_check_run(by_bot[-1])
        combined = _combine_with_other_pull_requests(context, content, listed, by_bot[-1].conclusion)
        if combined is None:
            return
        content = combined
    body = _check_run_body(context, name, content)
    external_id = body["external_id"]

    # GitHub counts only the latest check run of a name. If a pull request's own workflow has created one with the
    # bot's name, the bot overrides it by creating a newer one.
    latest = same_name[-1] if same_name else None
    if latest and latest.external_id == external_id:
        return

    def was_applied() -> bool:
        """Return whether the write took effect although it seemed to fail. This is asked before it is retried."""
        path = f"commits/{context.head_sha}/check-runs"
        for check_run in context.api.paginate(CheckRun, path, "check_runs", check_name=name, filter="all"):
            if check_run.external_id == external_id and (latest is None or check_run.id >= latest.id):
                return True
        return False

    if latest and _can_update(latest, content.pull_requests[0]):
        context.api.write("PATCH", f"check-runs/{latest.id}", body, was_applied)
    else:
        context.api.write("POST", "check-runs", {**body, "head_sha": context.head_sha}, was_applied)


def _check_run_body(context: CommitContext, name: str, content: _CheckContent) -> dict[str, Any]:
    """Return the request for a check run.

    Its `external_id` is `checks:NUMBERS:HASH`. The numbers are the content's pull requests, and the hash tells whether
    the published content is still current.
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
        "external_id": f"{BOT_EXTERNAL_ID_PREFIX}{_join_numbers(content.pull_requests)}:{content_hash}",
        "details_url": _pull_request_url(context, content),
        **progress,
        "output": {"title": content.title, "summary": content.summary, "annotations": annotations},
    }


def _can_update(check_run: CheckRun, number: int) -> bool:
    """A completed check run cannot be reopened or lose its annotations, so only an unfinished one is updated."""
    is_for_this_pull_request = is_created_by_bot(check_run) and _pull_requests_of_check_run(check_run)[:1] == [number]
    return is_for_this_pull_request and check_run.status != "completed"


# Pull requests that share a commit


def _combine_with_other_pull_requests(
    context: CommitContext, content: _CheckContent, listed: list[int], published_state: str | None
) -> _CheckContent | None:
    """Return what the check must show now, or None if it must stay as it is.

    `listed` are the pull requests that the published check stands for.
    """
    own_number = context.number
    if published_state == "success" and content.state != "success":
        return content
    others = [number for number in listed if number != own_number and _is_open_on_same_commit(context, number)]
    if not others:
        return content

    if content.state != "success":
        is_listed_behind_another = own_number in listed and listed[0] in others
        return None if is_listed_behind_another else replace(content, pull_requests=[own_number, *others])
    if own_number not in listed:
        return None
    # The other pull request's verdict is not at hand. It replaces this content when the bot next looks at it.
    title = context.settings.say("check.shared-commit", number=others[0])
    return _CheckContent("pending", title, summary=title, annotations=[], pull_requests=others)


def _is_open_on_same_commit(context: CommitContext, number: int) -> bool:
    other = context.api.get_or_none(PullRequestPayload, f"pulls/{number}")
    return other is not None and other.state == "open" and other.head.sha == context.head_sha


def _pull_request_url(context: CommitContext, content: _CheckContent) -> str:
    """Return the page of the content's first pull request, with the numbers of any others in the URL's fragment."""
    first, *others = content.pull_requests
    url = f"{context.repository.html_url}/pull/{first}"
    return url + _OTHERS_FRAGMENT + _join_numbers(others) if others else url


def _pull_requests_of_status(status: CommitStatus) -> list[int]:
    first, _, others = (status.target_url or "").rpartition("/")[2].partition(_OTHERS_FRAGMENT)
    return _split_numbers(first) + _split_numbers(others)


def _pull_requests_of_check_run(bot_check_run: CheckRun) -> list[int]:
    numbers_and_hash = (bot_check_run.external_id or "").removeprefix(BOT_EXTERNAL_ID_PREFIX)
    return _split_numbers(numbers_and_hash.partition(":")[0])


def _join_numbers(numbers: list[int]) -> str:
    return ",".join(map(str, numbers))


def _split_numbers(text: str) -> list[int]:
    return [int(part) for part in text.split(",") if part.isdecimal()]

"""Chooses the pull requests for a sweep, which makes up for lost events without using up GitHub's rate limit."""

import time
from collections.abc import Iterator
from datetime import UTC, datetime
from itertools import islice

from checks.bot.backport import backport_targets
from checks.bot.comments import bot_comment_kind
from checks.bot.github.client import PAGE_SIZE, log
from checks.bot.github.errors import ignore_not_found
from checks.bot.github.payloads import IssueComment, PullRequestPayload, Workflow, WorkflowRun
from checks.bot.repo_session import RepoSession
from checks.core.workflow_names import BOT_WORKFLOW, TESTS_WORKFLOW

_SHARE_OF_HOURLY_LIMIT = 1 / 5
_REQUESTS_FOR_LARGE_REFRESH = 40  # no refresh starts unless this many are left
_SHARE_FOR_UNANSWERED = 3 / 4  # the rest is kept for the others, so that each of them has a turn
_MAX_COMMENTS_READ = 5 * PAGE_SIZE
_PULL_REQUESTS_PER_TURN = 3
_SECONDS_PER_TURN = 3600
_NEVER = datetime.min.replace(tzinfo=UTC)


def pull_requests_to_sweep(session: RepoSession, sweeps_per_hour: int = 1) -> Iterator[int]:
    """Yield numbers until the budget is spent. The caller has to refresh each before it asks for the next.

    First come the pull requests that changed after the bot last wrote there, newest first. The others follow, from a
    starting point that moves every hour, so that a change of the policy reaches all of them in the end.
    """
    api = session.api
    requests_before = api.request_count
    changed_at = _times_of_last_change(session)
    answered_at = _times_of_last_answer(session)
    budget = api.hourly_limit * _SHARE_OF_HOURLY_LIMIT / sweeps_per_hour - _REQUESTS_FOR_LARGE_REFRESH

    remaining = sorted(changed_at, key=lambda number: (changed_at[number], number), reverse=True)
    for number in [number for number in remaining if changed_at[number] > answered_at.get(number, _NEVER)]:
        if api.request_count - requests_before > budget * _SHARE_FOR_UNANSWERED:
            break
        remaining.remove(number)
        yield number

    start = int(time.time() // _SECONDS_PER_TURN) * _PULL_REQUESTS_PER_TURN % max(1, len(remaining))
    for index, number in enumerate(remaining[start:] + remaining[:start]):
        if api.request_count - requests_before > budget:
            log.info("%s pull requests are left for later sweeps, to spare the rate limit.", len(remaining) - index)
            return
        yield number


def _times_of_last_change(session: RepoSession) -> dict[int, datetime]:
    """Return the open pull requests, and the merged ones that ask for a backport, which changed since installation."""
    api = session.api
    installed_at = _time_of_installation(session)
    tests_ended_at: dict[str, datetime] = {}  # the end of a rerun does not count as an update of the pull request
    with ignore_not_found():
        path = f"actions/workflows/{TESTS_WORKFLOW}/runs"
        for run in islice(api.paginate(WorkflowRun, path, "workflow_runs", event="pull_request"), PAGE_SIZE):
            tests_ended_at.setdefault(run.head_sha, run.updated_at)

    times = {}
    for state, limit in (("open", None), ("closed", PAGE_SIZE)):
        newest_first = api.paginate(PullRequestPayload, "pulls", state=state, sort="updated", direction="desc")
        for pull_request in islice(newest_first, limit):
            if pull_request.updated_at < installed_at:
                break
            if state == "open" or backport_targets(pull_request):
                times[pull_request.number] = max(
                    pull_request.updated_at, tests_ended_at.get(pull_request.head.sha, _NEVER)
                )
    return times


def _time_of_installation(session: RepoSession) -> datetime:
    """Return when GitHub first saw the workflows, or else when the App was installed."""
    for file in (TESTS_WORKFLOW, BOT_WORKFLOW):
        workflow = session.api.get_or_none(Workflow, f"actions/workflows/{file}")
        if workflow:
            return workflow.created_at
    return session.account.installed_at(session.api.repository) or _NEVER


def _times_of_last_answer(session: RepoSession) -> dict[int, datetime]:
    times: dict[int, datetime] = {}
    newest_first = session.api.paginate(IssueComment, "issues/comments", sort="updated", direction="desc")
    for comment in islice(newest_first, _MAX_COMMENTS_READ):
        if bot_comment_kind(comment, session.account.login):
            times.setdefault(comment.number, comment.updated_at)
    return times

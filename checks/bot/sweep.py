"""Chooses the pull requests for a sweep, which makes up for lost events without using up GitHub's rate limit."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from itertools import islice

from checks.bot.backport import backport_targets
from checks.bot.comments import bot_comment_kind
from checks.bot.events import MergeGroup
from checks.bot.github.client import PAGE_SIZE, log
from checks.bot.github.errors import BudgetSpent, ignore_not_found
from checks.bot.github.payloads import GitReference, IssueComment, PullRequestPayload, Workflow, WorkflowRun
from checks.bot.repo_session import RepoSession
from checks.core.workflow_names import BOT_WORKFLOW, TESTS_WORKFLOW

_SHARE_OF_HOURLY_LIMIT = 1 / 5
_UNCOUNTED_REQUESTS = 5  # for signing in, and for a write that is redirected
_SHARE_FOR_URGENT = 3 / 4  # the rest is kept for the others, so that each of them has a turn
_RECENTLY = timedelta(hours=2)
_MAX_COMMENTS_READ = 5 * PAGE_SIZE
_PULL_REQUESTS_PER_TURN = 3
_SECONDS_PER_TURN = 3600
_NEVER = datetime.min.replace(tzinfo=UTC)


@contextmanager
def open_sweep(session: RepoSession, sweeps_per_hour: int = 1) -> Iterator[Iterator[int | MergeGroup]]:
    """Provide what has to be refreshed, most urgent first. The `with` block ends when the budget is spent."""
    try:
        yield _targets(session, sweeps_per_hour)
    except BudgetSpent:
        log.info("The other pull requests are left for later sweeps, to spare the rate limit.")
    finally:
        session.api.max_request_count = math.inf


def _targets(session: RepoSession, sweeps_per_hour: int) -> Iterator[int | MergeGroup]:
    """After the urgent ones, the starting point moves every hour, so that a new policy reaches all in the end."""
    api = session.api
    requests_before = api.request_count
    remaining = _changed_since_installation(session)
    budget = api.hourly_limit * _SHARE_OF_HOURLY_LIMIT / sweeps_per_hour - _UNCOUNTED_REQUESTS
    api.max_request_count = requests_before + budget

    with ignore_not_found():  # each merge group has a branch for as long as it waits
        groups = list(api.paginate(GitReference, "git/matching-refs/heads/gh-readonly-queue/"))
        yield from (MergeGroup(group.object.sha) for group in groups)

    for pull_request in _urgent(session, remaining):
        if api.request_count - requests_before > budget * _SHARE_FOR_URGENT:
            break
        remaining.remove(pull_request)
        yield pull_request.number

    start = int(time.time() // _SECONDS_PER_TURN) * _PULL_REQUESTS_PER_TURN % max(1, len(remaining))
    for pull_request in remaining[start:] + remaining[:start]:
        yield pull_request.number


def _changed_since_installation(session: RepoSession) -> list[PullRequestPayload]:
    """Return the open pull requests, and the merged ones that ask for a backport, newest first."""
    installed_at = _time_of_installation(session)
    found = []
    for state, limit in (("open", None), ("closed", PAGE_SIZE)):
        newest_first = session.api.paginate(PullRequestPayload, "pulls", state=state, sort="updated", direction="desc")
        for pull_request in islice(newest_first, limit):
            if pull_request.updated_at < installed_at:
                break
            if state == "open" or backport_targets(pull_request):
                found.append(pull_request)
    return sorted(found, key=lambda pull_request: pull_request.updated_at, reverse=True)


def _urgent(session: RepoSession, pull_requests: list[PullRequestPayload]) -> list[PullRequestPayload]:
    """Return those that the bot never answered or whose tests have ended since, and then those that just changed.

    Any comment counts as a change, and the bot may have nothing to write after it. So that urgency does not last.
    """
    answered_at, known_since = _times_of_last_answer(session)
    tests_ended_at: dict[str, datetime] = {}  # the end of a rerun does not count as an update of the pull request
    with ignore_not_found():
        path = f"actions/workflows/{TESTS_WORKFLOW}/runs"
        for run in islice(session.api.paginate(WorkflowRun, path, "workflow_runs", event="pull_request"), PAGE_SIZE):
            if run.is_completed and not run.is_idle:
                tests_ended_at.setdefault(run.head_sha, run.updated_at)

    neglected, just_changed = [], []
    for pull_request in pull_requests:
        answered = answered_at.get(pull_request.number, known_since)
        has_changed = pull_request.updated_at > answered
        has_new_results = tests_ended_at.get(pull_request.head.sha, _NEVER) > answered
        if has_new_results or (has_changed and pull_request.number not in answered_at):
            neglected.append(pull_request)
        elif has_changed and datetime.now(UTC) - pull_request.updated_at < _RECENTLY:
            just_changed.append(pull_request)
    return neglected + just_changed


def _time_of_installation(session: RepoSession) -> datetime:
    """Return when GitHub first saw the workflows, or else when the App was installed."""
    for file in (TESTS_WORKFLOW, BOT_WORKFLOW):
        workflow = session.api.get_or_none(Workflow, f"actions/workflows/{file}")
        if workflow:
            return workflow.created_at
    return session.account.installed_at(session.api.repository) or _NEVER


def _times_of_last_answer(session: RepoSession) -> tuple[dict[int, datetime], datetime]:
    """Return when the bot last wrote on each pull request, and the time before which that was not looked up."""
    newest_first = session.api.paginate(IssueComment, "issues/comments", sort="updated", direction="desc")
    comments = list(islice(newest_first, _MAX_COMMENTS_READ))
    times: dict[int, datetime] = {}
    for comment in comments:
        if bot_comment_kind(comment, session.account.login):
            times.setdefault(comment.number, comment.updated_at)
    return times, comments[-1].updated_at if len(comments) == _MAX_COMMENTS_READ else _NEVER

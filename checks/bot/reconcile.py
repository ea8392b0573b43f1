"""Brings a pull request up to date. Every event, in whatever order it arrives, leads here.

One such update is called a refresh. It reads the pull request as it is now, carries out new commands, judges the
change, and writes whatever differs from what GitHub shows. So a lost, late or repeated event does no harm.
"""

from collections.abc import Callable, Sequence
from functools import partial

from checks.bot.artifacts import is_report_of
from checks.bot.backport import open_backports
from checks.bot.ci.jobs import CommitChecks
from checks.bot.ci.status import read_ci_status
from checks.bot.commands.handle import find_skips, handle_new_commands
from checks.bot.comments import STATUS_COMMENT
from checks.bot.events import MergeGroup
from checks.bot.github.client import log
from checks.bot.github.errors import GitHubError, GitHubUnavailable
from checks.bot.merge_queue import reconcile_merge_group
from checks.bot.outcome import RefreshOutcome
from checks.bot.publish import publish_report, status_comment_body
from checks.bot.pull_request_context import PullRequestContext
from checks.bot.repo_session import RepoSession
from checks.bot.staleness import (
    StaleRefresh,
    check_before_next_write,
    raise_if_pull_request_changed,
    raise_if_test_runs_changed,
)
from checks.bot.state import BotState
from checks.bot.verify_results import judge_pull_request, report_for_error
from checks.core.errors import CannotCheck
from checks.core.report import Report

_MAX_ATTEMPTS = 4


def reconcile(
    session: RepoSession, number: int | MergeGroup, given_reports: Sequence[Report] | None = None
) -> RefreshOutcome:
    """Refresh an open pull request or a merge group, or open the backports of a merged one.

    `given_reports` come from the command line, and replace the artifacts of the tests workflow.
    """
    if isinstance(number, MergeGroup):
        return reconcile_merge_group(session, number.sha)
    return _repeat_until_current(session, number, partial(_refresh, given_reports=given_reports))


def reconcile_ci_status(session: RepoSession, number: int) -> RefreshOutcome:
    """Refresh only the comment with the CI status, as `checks status` does."""
    return _repeat_until_current(session, number, _refresh_ci_status)


def _repeat_until_current(
    session: RepoSession, number: int, refresh: Callable[[PullRequestContext], RefreshOutcome]
) -> RefreshOutcome:
    """Call `refresh`, and call it again if the pull request changed in the meantime."""
    api = session.api
    for _ in range(_MAX_ATTEMPTS):
        api.before_next_write = None  # an earlier refresh that wrote nothing has left its check here
        writes_before = api.write_count
        context = PullRequestContext(session, number)
        try:
            outcome = refresh(context)
            if api.write_count > writes_before:
                with outcome.recording_write_errors():
                    raise_if_pull_request_changed(context)
        except StaleRefresh:
            continue
        return outcome
    raise GitHubUnavailable(f"Pull request {number} kept changing while the bot was checking it.")


def _refresh(context: PullRequestContext, given_reports: Sequence[Report] | None) -> RefreshOutcome:
    for report in given_reports or ():
        _require_report_of_head(context, report)
    if context.pull_request.state == "open":
        return _refresh_open_pull_request(context, given_reports)

    log.info("Pull request %s is closed, so it is not checked.", context.number)
    outcome = RefreshOutcome()
    with outcome.recording_write_errors():
        open_backports(context)
    return outcome


def _require_report_of_head(context: PullRequestContext, report: Report) -> None:
    if is_report_of(report, context.head_sha):
        return
    tested = report.change.head[:7] if report.change else "no commit"
    raise CannotCheck(
        f"Nothing was posted, because a report is not of the head of pull request {context.number}. "
        f"The report is of {tested}, and the head is {context.head_sha[:7]}.",
        "Check the number after --pr. If the pull request was pushed to since, run the tests on its new head.",
    )


def _refresh_open_pull_request(context: PullRequestContext, given_reports: Sequence[Report] | None) -> RefreshOutcome:
    api = context.api
    outcome = RefreshOutcome()
    state = _read_state(context)
    checks = CommitChecks.read(api, context.head_sha)

    writes_before_commands = api.write_count
    with outcome.recording_write_errors():
        state = handle_new_commands(context, state, checks.jobs)
    if api.write_count > writes_before_commands:  # a command may have restarted a job
        checks = CommitChecks.read(api, context.head_sha)

    skips = find_skips(context, state)
    outcome.report = judge_pull_request(context, checks, state, skips, given_reports)

    writes_before_publishing = api.write_count
    try:
        publish_report(context, checks, outcome.report, state, skips, outcome)
    except GitHubError:
        raise
    except CannotCheck as error:  # one of the repository's own templates failed
        outcome.report = report_for_error(context, error)
        context.fall_back_to_default_settings(error)
        publish_report(context, checks, outcome.report, state, skips, outcome)
    if api.write_count > writes_before_publishing:
        with outcome.recording_write_errors():
            raise_if_test_runs_changed(context, checks)
    return outcome


def _refresh_ci_status(context: PullRequestContext) -> RefreshOutcome:
    jobs = CommitChecks.read(context.api, context.head_sha).jobs
    status = read_ci_status(context, jobs, find_skips(context, _read_state(context)))
    outcome = RefreshOutcome(ci_status=status)
    check_before_next_write(context)
    with outcome.recording_write_errors():
        context.comments.publish_all({STATUS_COMMENT: status_comment_body(context, status)})
    return outcome


def _read_state(context: PullRequestContext) -> BotState:
    newest_comment_id = max((comment.id for comment in context.comments.all), default=0)
    return context.comments.stored_state().with_head(context.head_sha, newest_comment_id)

"""Keeps a slow refresh from publishing an outdated verdict.

Several runs of the bot can work on one pull request at the same time, and its author can push or edit meanwhile. So a
refresh reads GitHub again before and after it writes, and starts over if what it has judged is no longer current.
"""

from collections.abc import Sequence

from checks.bot.ci.jobs import CommitChecks, read_workflow_runs
from checks.bot.github.client import GitHubApi
from checks.bot.github.payloads import PullRequestPayload, WorkflowRun
from checks.bot.pull_request_context import PullRequestContext
from checks.core.workflow_names import TESTS_WORKFLOW


class StaleRefresh(Exception):
    """The pull request or its test results changed during a refresh, which therefore has to start over."""


def raise_if_pull_request_changed(context: PullRequestContext) -> None:
    current = context.api.get(PullRequestPayload, f"pulls/{context.pull_request.number}")
    if current.has_changed_since(context.pull_request):
        raise StaleRefresh


def check_before_next_write(context: PullRequestContext) -> None:
    """Check for changes just before the next write. A refresh that writes nothing then saves the request."""
    context.api.before_next_write = lambda: raise_if_pull_request_changed(context)


def raise_if_test_runs_changed(context: PullRequestContext, judged_checks: CommitChecks) -> None:
    """Raise `StaleRefresh` if the tests have finished or restarted since `judged_checks` was read.

    Another run of the bot may have published the final verdict just before this one overwrote it with `pending`. No
    later event would correct that.
    """
    if have_test_runs_changed(context.api, context.head_sha, judged_checks):
        raise StaleRefresh


def have_test_runs_changed(api: GitHubApi, commit: str, judged_checks: CommitChecks) -> bool:
    return _completed_test_runs(read_workflow_runs(api, commit)) != _completed_test_runs(judged_checks.workflow_runs)


def _completed_test_runs(runs: Sequence[WorkflowRun]) -> list[WorkflowRun]:
    return [run for run in runs if run.workflow_file == TESTS_WORKFLOW and run.is_completed and not run.is_idle]

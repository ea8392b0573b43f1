"""Publishes the required check on a merge group, which is the commit that GitHub's merge queue is about to merge.

The pull request passed every rule before it entered the queue. What can still go wrong is that it breaks together with
the changes ahead of it, so only the build, the tests and the commands are judged again.
"""

import re
from dataclasses import replace

from checks import pipeline
from checks.bot.artifacts import read_run_reports
from checks.bot.ci.jobs import CommitChecks
from checks.bot.commit_context import CommitContext
from checks.bot.github.errors import GitHubError
from checks.bot.github.payloads import Repo, WorkflowRun
from checks.bot.outcome import RefreshOutcome
from checks.bot.repo_session import RepoSession
from checks.bot.required_check import MAX_SUMMARY_BYTES, publish_verdict
from checks.bot.staleness import have_test_runs_changed
from checks.bot.verify_results import report_for_error
from checks.core.change import PullRequest
from checks.core.errors import CannotCheck
from checks.core.options import RunOptions
from checks.core.report import Report
from checks.core.workflow_names import TESTS_WORKFLOW
from checks.report.comments import Page, review
from checks.steps import STEP_NAMES
from checks.steps.ci_results import CiResults

_STEPS = ("build", "tests", "commands")
_QUEUE_BRANCH = re.compile(r"gh-readonly-queue/(?P<base>.+)/pr-(?P<number>\d+)-[0-9a-f]+")


def reconcile_merge_group(session: RepoSession, commit: str) -> RefreshOutcome:
    session.api.before_next_write = None
    while True:
        checks = CommitChecks.read(session.api, commit)
        outcome = _refresh(session, commit, checks)
        if outcome.report is None or not have_test_runs_changed(session.api, commit, checks):
            return outcome


def _refresh(session: RepoSession, commit: str, checks: CommitChecks) -> RefreshOutcome:
    """Only GitHub can start a run with the event `merge_group`, so such a run proves what the commit is."""
    runs = [run for run in checks.workflow_runs if run.workflow_file == TESTS_WORKFLOW and run.event == "merge_group"]
    branch = _QUEUE_BRANCH.fullmatch(runs[-1].head_branch or "") if runs else None
    if branch is None:
        return RefreshOutcome()
    repository = session.api.get(Repo, "")
    text = PullRequest(target=branch["base"])
    context = CommitContext(session, repository, int(branch["number"]), branch["base"], commit, text, is_approved=True)
    report = _judge(context, checks, runs[-1])

    outcome = RefreshOutcome(report, verdict_is_unpublished=True)
    summary = review(Page(context.settings.templates, repository.html_url, commit), report, MAX_SUMMARY_BYTES)
    with outcome.recording_write_errors():
        publish_verdict(context, checks, report, summary)
        outcome.verdict_is_unpublished = False
    return outcome


def _judge(context: CommitContext, checks: CommitChecks, run: WorkflowRun) -> Report:
    if context.loaded_settings.error:
        return report_for_error(context, context.loaded_settings.error)
    try:
        head = read_run_reports(context, checks, run)
        ci_results = CiResults(head.reports, knows_job_names=True, waiting_reason=head.waiting_reason)
        options = RunOptions(skip=[name for name in STEP_NAMES if name not in _STEPS])
        return pipeline.run_on_ci_results(replace(context.run_context, options=options), ci_results, [])
    except GitHubError:
        raise
    except CannotCheck as error:
        return report_for_error(context, error)

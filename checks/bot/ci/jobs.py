"""Reads what has run on a commit, and turns its check runs and commit statuses into one list of jobs.

GitHub keeps every earlier result of a job. The list has one entry for each job, with its latest result.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import TypeVar

from checks.bot.ci.model import Job, JobState
from checks.bot.github.client import GitHubApi
from checks.bot.github.errors import ignore_not_found
from checks.bot.github.payloads import CheckRun, CommitStatus, Resource, WorkflowRun
from checks.core.workflow_names import (
    BOT_JOB,
    BOT_WORKFLOW,
    FINDINGS_CHECK,
    REQUIRED_CHECK,
    SWEEP_WORKFLOW,
)

R = TypeVar("R", bound=Resource)

BOT_EXTERNAL_ID_PREFIX = f"{REQUIRED_CHECK}:"
"""The bot recognises the check runs that it created by this prefix of their `external_id`."""
_BOT_WORKFLOWS = (BOT_WORKFLOW, SWEEP_WORKFLOW)

# In both tables, any other value means that the job failed.
_STATE_BY_CONCLUSION: dict[str | None, JobState] = {
    "success": "passed",
    "neutral": "skipped",
    "skipped": "skipped",
    "action_required": "waiting",
}
_STATE_BY_COMMIT_STATUS: dict[str, JobState] = {"success": "passed", "pending": "running"}


@dataclass(frozen=True)
class _WorkflowKey:
    """Workflow runs with the same key replace each other, as when an edit of the title starts a workflow again.

    The key includes the fork and the branch, because another pull request may have the same commit.
    """

    path: str
    is_push: bool
    head_repository: Resource | None
    head_branch: str | None

    @classmethod
    def of(cls, run: WorkflowRun) -> "_WorkflowKey":
        return cls(run.path, run.event == "push", run.head_repository, run.head_branch)


@dataclass(frozen=True)
class CommitChecks:
    """Everything that has run on one commit. Each list has the oldest entry first."""

    api: GitHubApi
    workflow_runs: Sequence[WorkflowRun]
    check_runs: Sequence[CheckRun]
    statuses: Sequence[CommitStatus]

    @classmethod
    def read(cls, api: GitHubApi, commit: str) -> "CommitChecks":
        all_runs = read_workflow_runs(api, commit)
        check_runs = _oldest_first(api.paginate(CheckRun, f"commits/{commit}/check-runs", "check_runs", filter="all"))
        idle_suites = {run.check_suite_id for run in all_runs if run.is_idle}
        check_runs = [
            check_run
            for check_run in check_runs
            if is_created_by_bot(check_run) or not (check_run.check_suite and check_run.check_suite.id in idle_suites)
        ]
        return cls(api, [run for run in all_runs if not run.is_idle], check_runs, _read_statuses(api, commit))

    @classmethod
    def read_on_branch(cls, api: GitHubApi, commit: str, job_names: Iterable[str]) -> "CommitChecks":
        """Read only the named check runs of a commit that was pushed to a branch.

        Reading all of them would be slow, because every run of the bot's workflow adds one to the default branch's tip.
        """
        check_runs: list[CheckRun] = []
        for name in job_names:
            check_runs += api.paginate(CheckRun, f"commits/{commit}/check-runs", "check_runs", check_name=name)
        workflow_runs = read_workflow_runs(api, commit, event="push")
        return cls(api, workflow_runs, _oldest_first(check_runs), _read_statuses(api, commit))

    @cached_property
    def jobs(self) -> list[Job]:
        jobs = [self._job_from_check_runs(history) for history in self._check_runs_by_job()]
        jobs += [_job_from_statuses(history) for history in self._statuses_by_job()]

        # A workflow run that is queued, awaits approval or could not start has no jobs, so the run itself is listed.
        runs_with_jobs = {job.run_id for job in jobs}
        for run in self._latest_runs.values():
            if run.id not in runs_with_jobs and run.workflow_file not in _BOT_WORKFLOWS:
                state = _job_state(run.status, run.conclusion)
                jobs.append(Job(name=run.name or run.path, state=state, url=run.html_url, run_id=run.id))
        return jobs

    @cached_property
    def _latest_runs(self) -> dict[_WorkflowKey, WorkflowRun]:
        return {_WorkflowKey.of(run): run for run in self.workflow_runs}

    @cached_property
    def _runs_by_check_suite(self) -> dict[int | None, WorkflowRun]:
        return {run.check_suite_id: run for run in self.workflow_runs}

    def _workflow_run_of(self, check_run: CheckRun) -> WorkflowRun | None:
        """Return the workflow run that a check run is a job of, or None if it is not a job of GitHub Actions."""
        # GitHub files a check run that the bot creates in Actions under some unrelated workflow run's check suite.
        if check_run.check_suite is None or is_created_by_bot(check_run):
            return None
        return self._runs_by_check_suite.get(check_run.check_suite.id)

    def _check_runs_by_job(self) -> list[list[CheckRun]]:
        """Return each job's check runs, oldest first. The bot's own job and its annotations are left out."""
        histories = defaultdict(list)
        for check_run in self.check_runs:
            run = self._workflow_run_of(check_run)
            if check_run.name == FINDINGS_CHECK and is_created_by_bot(check_run):
                continue
            if check_run.name == BOT_JOB and run and run.workflow_file in _BOT_WORKFLOWS:
                continue
            workflow_or_app = _WorkflowKey.of(run) if run else check_run.app
            histories[workflow_or_app, check_run.name].append(check_run)
        return list(histories.values())

    def _statuses_by_job(self) -> list[list[CommitStatus]]:
        histories = defaultdict(list)
        for status in self.statuses:
            histories[status.context].append(status)
        return list(histories.values())

    def _job_from_check_runs(self, history: Sequence[CheckRun]) -> Job:
        latest = history[-1]
        run = self._workflow_run_of(latest)
        attempts = self._attempts_in_run(history, run)
        failed_before = any(attempt.conclusion in ("failure", "timed_out") for attempt in attempts)

        state = _job_state(latest.status, latest.conclusion)
        if run and self._is_about_to_run_again(latest, run):
            state = "waiting"
            run = self._latest_runs[_WorkflowKey.of(run)]
        has_result = state in ("passed", "failed")
        return Job(
            name=latest.name,
            state=state,
            workflow=run.name if run else None,
            reruns=max(0, len(attempts) - 1),
            seconds=_seconds_between(latest.started_at, latest.completed_at) if has_result else None,
            url=latest.html_url,
            summary=latest.output.title,
            id=latest.id,
            run_id=run.id if run else None,
            app_id=latest.app.id if latest.app else None,
            passed_on_rerun=state == "passed" and failed_before,
        )

    def _attempts_in_run(self, history: Sequence[CheckRun], run: WorkflowRun | None) -> list[CheckRun]:
        """Return one check run for each time that a job really ran as part of `run`.

        When only the failed jobs are rerun, GitHub copies the other jobs under new IDs. A copy keeps its start time.
        """
        attempts_by_start_time = {}
        for check_run in history:
            if self._workflow_run_of(check_run) is run and not is_created_by_bot(check_run):
                attempts_by_start_time[check_run.started_at] = check_run
        return list(attempts_by_start_time.values())

    def _is_about_to_run_again(self, check_run: CheckRun, run: WorkflowRun) -> bool:
        """Return whether a job's result is outdated, because a newer run or attempt has not started the job yet."""
        latest_run = self._latest_runs[_WorkflowKey.of(run)]
        if latest_run.is_completed:
            return False
        if latest_run is not run:
            return True
        return run.run_attempt > 1 and check_run.id not in self._job_ids_of_active_reruns[run.id]

    @cached_property
    def _job_ids_of_active_reruns(self) -> dict[int, set[int]]:
        """The jobs in the current attempt of each workflow run that is being rerun, by the ID of the run."""
        job_ids = {}
        for run in self._latest_runs.values():
            if run.run_attempt > 1 and not run.is_completed:
                job_ids[run.id] = {job.id for job in self.api.paginate(Resource, f"actions/runs/{run.id}/jobs", "jobs")}
        return job_ids


def is_created_by_bot(check_run: CheckRun) -> bool:
    return (check_run.external_id or "").startswith(BOT_EXTERNAL_ID_PREFIX)


def read_workflow_runs(api: GitHubApi, commit: str, **filters: str) -> list[WorkflowRun]:
    """Return the workflow runs of a commit, oldest first."""
    with ignore_not_found():  # GitHub Enterprise Server may have Actions turned off
        return _oldest_first(api.paginate(WorkflowRun, "actions/runs", "workflow_runs", head_sha=commit, **filters))
    return []


def _read_statuses(api: GitHubApi, commit: str) -> list[CommitStatus]:
    return _oldest_first(api.paginate(CommitStatus, f"commits/{commit}/statuses"))


def _oldest_first(resources: Iterable[R]) -> list[R]:
    return sorted(resources, key=lambda resource: resource.id)


def _job_from_statuses(history: Sequence[CommitStatus]) -> Job:
    """A CI system sets a `pending` status when an attempt starts, and another status with that attempt's result."""
    *earlier, latest = history
    is_bot_verdict = latest.context == REQUIRED_CHECK  # a changed verdict is not a rerun

    earlier_results = []
    started_at = None  # of the latest attempt
    for status in earlier:
        if status.state != "pending" and not is_bot_verdict:
            earlier_results.append(status.state)
            started_at = None
        elif started_at is None:
            started_at = status.created_at

    state = _STATE_BY_COMMIT_STATUS.get(latest.state, "failed")
    return Job(
        name=latest.context,
        state=state,
        reruns=len(earlier_results),
        seconds=None if state == "running" else _seconds_between(started_at, latest.created_at),
        url=latest.target_url,
        summary=latest.description,
        passed_on_rerun=state == "passed" and any(result != "success" for result in earlier_results),
    )


def _job_state(status: str | None, conclusion: str | None) -> JobState:
    """Return the state of a check run or a workflow run."""
    if status == "completed":
        return _STATE_BY_CONCLUSION.get(conclusion, "failed")
    if status == "in_progress":
        return "running"
    return "waiting"


def _seconds_between(start: datetime | None, end: datetime | None) -> int | None:
    if start is None or end is None:
        return None
    return max(0, round((end - start).total_seconds()))

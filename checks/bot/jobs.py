"""Reads a commit's check runs and commit statuses as one list of jobs."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from operator import attrgetter
from urllib.parse import quote

from checks.bot.ci_status import Job, JobState
from checks.bot.github.client import Api, GitHubRefused, absent_is_fine
from checks.bot.github.payloads import Branch, CheckRun, CommitStatus, Identified, RequiredCheck, Rule, Run
from checks.core.workflow_names import BOT_JOB, BOT_WORKFLOW, FINDINGS_CHECK, REQUIRED_CHECK

_BY_ID = attrgetter("id")
OURS = f"{REQUIRED_CHECK}:"  # the start of the external id of our own check runs
_CONCLUSIONS: dict[str | None, JobState] = {
    "success": "passed",
    "neutral": "skipped",
    "skipped": "skipped",
    "action_required": "waiting",
}
_STATUSES: dict[str, JobState] = {"success": "passed", "pending": "running"}


def is_workflow(run: Run, file: str) -> bool:
    return run.path.partition("@")[0].rpartition("/")[2] == file


def read_runs(api: Api, commit: str, **filters: str) -> list[Run]:
    with absent_is_fine():  # a server may have no Actions
        return sorted(api.pages(Run, "actions/runs", "workflow_runs", head_sha=commit, **filters), key=_BY_ID)
    return []


@dataclass(frozen=True)
class Ci:
    """All that has run on one commit, oldest first."""

    api: Api
    runs: Sequence[Run]
    checks: Sequence[CheckRun]
    statuses: Sequence[CommitStatus]

    @classmethod
    def read(cls, api: Api, commit: str) -> "Ci":
        runs = read_runs(api, commit)
        checks = sorted(api.pages(CheckRun, f"commits/{commit}/check-runs", "check_runs", filter="all"), key=_BY_ID)
        return cls(api, runs, checks, sorted(api.pages(CommitStatus, f"commits/{commit}/statuses"), key=_BY_ID))

    @classmethod
    def read_named(cls, api: Api, commit: str, names: Iterable[str]) -> "Ci":
        """Just some jobs of a branch's commit. All of them would include every run of the bot since it landed."""
        path = f"commits/{commit}/check-runs"
        checks = (each for name in names for each in api.pages(CheckRun, path, "check_runs", check_name=name))
        statuses = sorted(api.pages(CommitStatus, f"commits/{commit}/statuses"), key=_BY_ID)
        return cls(api, read_runs(api, commit, event="push"), sorted(checks, key=_BY_ID), statuses)

    @cached_property
    def jobs(self) -> list[Job]:
        jobs = [*self._check_jobs(), *self._status_jobs()]
        started = {job.run_id for job in jobs}
        for run in self._newest.values():
            # A workflow that is queued, awaits approval or could not start has no jobs to show.
            if run.id not in started and not is_workflow(run, BOT_WORKFLOW):
                state = _state(run.status, run.conclusion)
                jobs.append(Job(name=run.name or run.path, state=state, url=run.html_url, run_id=run.id))
        return jobs

    @cached_property
    def _newest(self) -> dict[tuple[object, ...], Run]:
        """A workflow's later run replaces its earlier one, as after an edit of the title."""
        return {_series(run): run for run in self.runs}

    def _check_jobs(self) -> Iterator[Job]:
        runs = {run.check_suite_id: run for run in self.runs}
        histories: dict[tuple[object, str], list[tuple[CheckRun, Run | None]]] = defaultdict(list)
        for check in (each for each in self.checks if not (each.name == FINDINGS_CHECK and is_ours(each))):
            run = runs.get(check.check_suite.id) if check.check_suite and not is_ours(check) else None
            if not (run and check.name == BOT_JOB and is_workflow(run, BOT_WORKFLOW)):
                histories[_series(run) if run else check.app, check.name].append((check, run))
        for history in histories.values():
            check, run = history[-1]
            # A rerun of failed jobs copies the others under new ids, with the times that they had.
            tries = {each.started_at: each for each, its_run in history if its_run is run and not is_ours(each)}
            state = _state(check.status, check.conclusion)
            if run and self._is_due_again(check, run):
                run, state = self._newest[_series(run)], "waiting"
            yield Job(
                name=check.name,
                state=state,
                workflow=run.name if run else None,
                reruns=max(0, len(tries) - 1),
                seconds=_seconds(check.started_at, check.completed_at) if state in ("passed", "failed") else None,
                url=check.html_url,
                summary=check.output.title,
                id=check.id,
                run_id=run.id if run else None,
                app_id=check.app.id if check.app else None,
                passed_on_rerun=state == "passed"
                and any(each.conclusion in ("failure", "timed_out") for each in tries.values()),
            )

    def _is_due_again(self, check: CheckRun, run: Run) -> bool:
        """Whether a run is under way that has yet to start this job, so that the result we see is of the past."""
        newest = self._newest[_series(run)]
        if newest.status == "completed":
            return False
        return newest is not run or (run.run_attempt > 1 and check.id not in self._attempted[run.id])

    @cached_property
    def _attempted(self) -> dict[int, set[int]]:
        """The jobs of each rerun that is under way."""
        return {
            run.id: {job.id for job in self.api.pages(Identified, f"actions/runs/{run.id}/jobs", "jobs")}
            for run in self._newest.values()
            if run.status != "completed" and run.run_attempt > 1
        }

    def _status_jobs(self) -> Iterator[Job]:
        histories = defaultdict(list)
        for status in self.statuses:
            histories[status.context].append(status)
        for context, (*earlier, last) in histories.items():
            ended = [status for status in earlier if status.state != "pending" and context != REQUIRED_CHECK]
            began = (status.created_at for status in earlier if not ended or status.id > ended[-1].id)
            state = _STATUSES.get(last.state, "failed")
            yield Job(
                name=context,
                state=state,
                reruns=len(ended),
                seconds=_seconds(next(began, None), last.created_at) if state != "running" else None,
                url=last.target_url,
                summary=last.description,
                passed_on_rerun=state == "passed" and any(status.state != "success" for status in ended),
            )


def required_checks(api: Api, name: str, branch: Branch) -> list[RequiredCheck]:
    """From branch protection and from rulesets, by the routes that need no admin rights."""
    protected = branch.protection.required_status_checks
    required = protected.checks or [RequiredCheck(context=context) for context in protected.contexts]
    required = [] if protected.enforcement_level == "off" else list(required)
    with suppress(GitHubRefused):  # an older server, or a plan, has no rulesets
        for rule in api.pages(Rule, f"rules/branches/{quote(name)}"):
            required += rule.parameters.required_status_checks
    return required


def with_required(jobs: Sequence[Job], required: Sequence[RequiredCheck]) -> list[Job]:
    """A required job that has not appeared is waiting."""

    def meets(job: Job, check: RequiredCheck) -> bool:
        app = check.app_id or check.integration_id
        return job.name == check.context and (app in (None, -1) or job.app_id in (None, app))

    absent = dict.fromkeys(check.context for check in required if not any(meets(job, check) for job in jobs))
    marked = [job.model_copy(update={"required": any(meets(job, check) for check in required)}) for job in jobs]
    return marked + [Job(name=name, state="waiting", required=True) for name in absent]


def _series(run: Run) -> tuple[object, ...]:
    """Another pull request may have the same commit, and its runs do not replace ours."""
    return run.path, run.event == "push", run.head_repository, run.head_branch


def is_ours(check: CheckRun) -> bool:
    return (check.external_id or "").startswith(OURS)


def _state(status: str | None, conclusion: str | None) -> JobState:
    if status == "completed":
        return _CONCLUSIONS.get(conclusion, "failed")
    return "running" if status == "in_progress" else "waiting"


def _seconds(start: datetime | None, end: datetime | None) -> int | None:
    return max(0, round((end - start).total_seconds())) if start and end else None

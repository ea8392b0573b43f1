"""The CI status of a pull request: its jobs, which are required, and why those that failed did."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import get_args

from checks.bot.ci_status import Job, JobCounts, JobState, Status
from checks.bot.commands import answers_to
from checks.bot.jobs import Ci, required_checks, with_required
from checks.bot.pull_request_context import PullRequestContext
from checks.core.errors import CannotCheck
from checks.core.workflow_names import REQUIRED_CHECK
from checks.explain.explain_log import explain_log
from checks.explain.explanation import Explanation

MAX_LOG_BYTES = 200 << 20
_MOST_LOGS = 10  # each costs a request and a download


def read_status(pr: PullRequestContext, jobs: Sequence[Job], skips: Mapping[str, str]) -> Status:
    """`skips` are the names that maintainers have skipped, and who did."""
    pull = pr.pull
    jobs = [_skipped(job, skips) for job in with_required(jobs, required_checks(pr.api, pull.base.ref, pr.branch))]
    jobs.sort(key=lambda job: (not job.required, get_args(JobState).index(job.state), job.label))
    if failed := [job for job in jobs if job.state == "failed"]:
        on_base = _on_base(pr, failed)
        logged = [job for job in failed if job.id and job.run_id][:_MOST_LOGS]
        jobs = [
            job.model_copy(
                update={
                    "fails_on_base": on_base.get(job.label) == "failed",
                    "explanation": _explanation(pr, job) if job in logged else None,
                }
            )
            if job.state == "failed"
            else job
            for job in jobs
        ]
    totals, required = JobCounts.of(jobs), JobCounts.of([job for job in jobs if job.required])
    return Status(
        verdict=required.verdict if required.jobs else totals.verdict if jobs else "incomplete",
        head=pull.head.sha,
        merge_base=pr.merge_base,
        target=pull.base.ref,
        totals=totals,
        required=required,
        optional=JobCounts.of([job for job in jobs if not job.required]),
        jobs=jobs,
    )


def _skipped(job: Job, skips: Mapping[str, str]) -> Job:
    by = next((user for name, user in skips.items() if answers_to(job, name)), None)
    return job.model_copy(update={"state": "skipped", "skipped_by": by}) if by and job.state != "passed" else job


def _on_base(pr: PullRequestContext, failed: Sequence[Job]) -> dict[str, JobState]:
    """How each job ended on the base branch's tip, or else on the merge base."""
    ended: dict[str, JobState] = {}
    for commit in dict.fromkeys(filter(None, (pr.branch.commit.sha, pr.merge_base))):
        if names := sorted({job.name for job in failed if job.label not in (*ended, REQUIRED_CHECK)})[:_MOST_LOGS]:
            jobs = Ci.read_named(pr.api, commit, names).jobs
            # Our own check on a commit of the base is the verdict on some other pull request.
            ended = {
                job.label: job.state
                for job in jobs
                if job.state in ("passed", "failed") and job.label != REQUIRED_CHECK
            } | ended
    return ended


def _explanation(pr: PullRequestContext, job: Job) -> Explanation | None:
    return pr.session.kept(("log", job.id, pr.settings.say.lang), partial(_explain, pr, job))


def _explain(pr: PullRequestContext, job: Job) -> Explanation | None:
    with pr.api.download(f"actions/jobs/{job.id}/logs", MAX_LOG_BYTES) as log:
        try:
            return explain_log(log, pr.settings.say) if log else None
        except CannotCheck:  # a job can print anything, such as the first bytes of an archive
            return None

"""Builds the CI status of a pull request: which jobs are required, which were skipped, and why the others failed."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import BinaryIO, get_args

from checks.bot.ci.job_names import job_has_name
from checks.bot.ci.jobs import CommitChecks
from checks.bot.ci.model import CiStatus, Job, JobCounts, JobState
from checks.bot.ci.required_jobs import mark_required_jobs, read_required_checks
from checks.bot.pull_request_context import PullRequestContext
from checks.core.errors import CannotCheck
from checks.core.report import Verdict
from checks.explain.explain_log import explain_log
from checks.explain.explanation import Explanation

_MAX_LOG_BYTES = 200 * 1024 * 1024
_MAX_LOGS = 10  # each costs one or two requests, with their downloads
_MAX_JOBS_COMPARED_WITH_BASE = 10  # each costs a request


def read_ci_status(context: PullRequestContext, jobs: Sequence[Job], skips: Mapping[str, str]) -> CiStatus:
    """Return the status of the head's `jobs`. `skips` maps each name in a `/skip-ci` to the maintainer who gave it."""
    base_name = context.pull_request.base.ref
    jobs = mark_required_jobs(jobs, read_required_checks(context.api, base_name, context.base_branch))
    jobs = [_apply_skips(job, skips) for job in jobs]
    jobs.sort(key=_display_order)
    jobs = _diagnose_failures(context, jobs)

    totals = JobCounts.of(jobs)
    required = JobCounts.of([job for job in jobs if job.required])
    return CiStatus(
        verdict=_overall_verdict(totals, required),
        head=context.head_sha,
        merge_base=context.merge_base,
        target=base_name,
        totals=totals,
        required=required,
        optional=JobCounts.of([job for job in jobs if not job.required]),
        jobs=jobs,
    )


def _overall_verdict(totals: JobCounts, required: JobCounts) -> Verdict:
    if required.jobs:
        return required.verdict
    if totals.jobs:
        return totals.verdict
    return "incomplete"  # nothing has run, so nothing has passed


def _display_order(job: Job) -> tuple[bool, int, str]:
    return not job.required, get_args(JobState).index(job.state), job.label


def _apply_skips(job: Job, skips: Mapping[str, str]) -> Job:
    if job.state == "passed":
        return job
    for name, maintainer in skips.items():
        if job_has_name(job, name):
            return job.model_copy(update={"state": "skipped", "skipped_by": maintainer})
    return job


def _diagnose_failures(context: PullRequestContext, jobs: Sequence[Job]) -> list[Job]:
    """Return the jobs with `fails_on_base` and `explanation` filled in for those that failed."""
    failed_jobs = [job for job in jobs if job.state == "failed"]
    if not failed_jobs:
        return list(jobs)
    jobs_on_base = _read_jobs_on_base(context, failed_jobs)
    # GitHub has the logs of GitHub Actions only.
    jobs_to_explain = [job for job in failed_jobs if job.id and job.run_id][:_MAX_LOGS]

    diagnosed = []
    for job in jobs:
        if job.state == "failed":
            on_base = jobs_on_base.get(job.label)
            fails_on_base = on_base is not None and on_base.state == "failed"
            passing_id = on_base.id if on_base and on_base.run_id and not fails_on_base else None
            explanation = _explain_failure(context, job, passing_id) if job in jobs_to_explain else None
            job = job.model_copy(update={"fails_on_base": fails_on_base, "explanation": explanation})
        diagnosed.append(job)
    return diagnosed


def _read_jobs_on_base(context: PullRequestContext, jobs: Sequence[Job]) -> dict[str, Job]:
    """Return, by label, the same jobs as they ended on the base branch's tip, or otherwise on the merge base."""
    commits = [context.base_sha]
    if context.merge_base and context.merge_base != context.base_sha:
        commits.append(context.merge_base)

    # The bot's verdict on a commit of the base branch is about some other pull request, so it is never compared.
    found: dict[str, Job] = {}
    for commit in commits:
        names = sorted({job.name for job in jobs if job.label not in found and not job.is_bot_verdict})
        if not names:
            break
        for base_job in CommitChecks.read_on_branch(context.api, commit, names[:_MAX_JOBS_COMPARED_WITH_BASE]).jobs:
            if base_job.state in ("passed", "failed") and not base_job.is_bot_verdict:
                found.setdefault(base_job.label, base_job)
    return found


def _explain_failure(context: PullRequestContext, job: Job, passing_id: int | None) -> Explanation | None:
    """Return what `checks explain` finds in a job's log, or None if the log cannot be read.

    `passing_id` is the same job on the base branch, if it passed there.
    """
    say = context.settings.say

    def download(job_id: int | None) -> AbstractContextManager[BinaryIO | None]:
        return context.api.download(f"actions/jobs/{job_id}/logs", _MAX_LOG_BYTES)

    def download_and_explain() -> Explanation | None:
        with download(job.id) as log_file, download(passing_id) if passing_id else nullcontext() as passing_log:
            if log_file is None:
                return None
            try:
                return explain_log(log_file, say, passing_log)
            except CannotCheck:  # a job can print anything, even bytes that make its log look like an archive
                return None

    return context.session.cached_download(("log", job.id, passing_id, say.lang), download_and_explain)

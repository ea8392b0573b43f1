"""Carries out `/re-run`, by asking GitHub Actions to run jobs again."""

from collections.abc import Sequence
from difflib import get_close_matches

from checks.bot.ci.job_names import job_has_name
from checks.bot.ci.model import Job
from checks.bot.github.errors import GitHubRefused
from checks.bot.github.payloads import WorkflowRun
from checks.bot.pull_request_context import PullRequestContext
from checks.core.messages import Message, NameList

_MAX_NAME_LENGTH = 200  # of a name that a reply repeats
_MAX_CLOSE_MATCHES = 3
_MAX_SUGGESTIONS_SHOWN = 5


def rerun_jobs(context: PullRequestContext, name: str, jobs: Sequence[Job]) -> list[Message]:
    """Rerun the jobs called `name`, or every failed job for `all-failed` or no name. Return what went wrong."""
    all_failed = name.lower() in ("all-failed", "")
    if all_failed:
        selected = [job for job in jobs if job.state == "failed" and not job.is_bot_verdict]
    else:
        selected = [job for job in jobs if job_has_name(job, name)]
    if not selected:
        return [Message("command.none-failed") if all_failed else unknown_job_message(name, jobs)]

    problems = []
    one_job_per_run: dict[int, Job] = {}  # GitHub accepts only one rerun of a workflow run at a time
    for job in selected:
        if job.run_id:
            one_job_per_run[job.run_id] = job
        else:
            problems.append(Message("command.foreign", name=job.label))
    for job in one_job_per_run.values():
        same_run = [other for other in selected if other.run_id == job.run_id]
        is_several = len(same_run) > 1
        if is_several and not any(other.state == "failed" for other in same_run):
            job = job.model_copy(update={"id": None})  # the whole run is the only way to rerun several passed jobs
        reason = _request_rerun(context, job, all_failed or is_several)
        if reason:
            problems.append(Message("command.refused", name=job.label, said=reason))
    return problems


def unknown_job_message(name: str, jobs: Sequence[Job]) -> Message:
    """Return the reply to a command that names no existing job. It suggests the closest names, or else all of them."""
    name = name[:_MAX_NAME_LENGTH]
    known_names = sorted({job.name for job in jobs if not job.is_bot_verdict})
    if not known_names:
        return Message("command.no-jobs", name=name or "-")
    suggestions = get_close_matches(name, known_names, _MAX_CLOSE_MATCHES) or known_names
    return Message("command.unknown", name=name or "-", near=NameList(suggestions, _MAX_SUGGESTIONS_SHOWN))


def _request_rerun(context: PullRequestContext, job: Job, all_failed: bool) -> Message | str | None:
    """Rerun a job, or all failed jobs of its workflow run. Return None, or the reason why that was not possible."""
    run_path = f"actions/runs/{job.run_id}"
    run = context.api.get(WorkflowRun, run_path)
    if run.awaits_approval:  # rerunning it would approve it, which only a maintainer may do
        return Message("reason.awaits-approval")
    if not run.is_completed:
        return Message("command.running")

    if not job.id:  # the entry stands for a workflow run that has no jobs
        rerun_path = f"{run_path}/rerun"
    elif all_failed:
        rerun_path = f"{run_path}/rerun-failed-jobs"
    else:
        rerun_path = f"actions/jobs/{job.id}/rerun"

    def was_applied() -> bool:
        return context.api.get(WorkflowRun, run_path).run_attempt > run.run_attempt

    try:
        context.api.write("POST", rerun_path, was_applied=was_applied)
    except GitHubRefused as error:
        return error.github_message
    return None

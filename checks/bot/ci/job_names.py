"""Matches the name that a user types in `/re-run NAME` or `/skip-ci NAME` to a job. Case does not matter."""

from checks.bot.ci.model import Job
from checks.core.suite_jobs import split_job_name
from checks.core.workflow_names import SUITE_JOB_PREFIX

SETUP_SKIP = "setup"
"""`/skip-ci setup` lets a pull request pass although its base branch has no policy or no tests workflow."""


def to_suite_name(job_name: str) -> str:
    """Return `unit` for any of `checks tests / suite unit`, `suite unit` and `Unit`."""
    without_workflow = job_name.lower().rpartition(" / ")[2]
    return without_workflow.removeprefix(SUITE_JOB_PREFIX)


def job_has_name(job: Job, name: str) -> bool:
    """Return whether `name` is the job's name, with or without its workflow, or the name of the suite that it runs."""
    if job.is_bot_verdict:  # the verdict can be neither skipped nor rerun
        return False
    names = [job.label.lower(), job.name.lower(), to_suite_name(job.name)]
    if job.name.startswith(SUITE_JOB_PREFIX):  # a suite may have several jobs, such as `suite unit (1 of 4)`
        names.append(split_job_name(to_suite_name(job.name))[0])
    return name.lower() in names

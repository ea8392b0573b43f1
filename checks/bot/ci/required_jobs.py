"""Finds out which jobs have to pass before GitHub lets a pull request merge."""

from collections.abc import Sequence
from contextlib import suppress
from urllib.parse import quote

from checks.bot.ci.model import Job
from checks.bot.github.client import GitHubApi
from checks.bot.github.errors import GitHubRefused
from checks.bot.github.payloads import Branch, RequiredStatusCheck, RulesetRule

_ANY_APP = -1  # GitHub's `app_id` for a required check that any App may report


def read_required_checks(api: GitHubApi, branch_name: str, branch: Branch) -> list[RequiredStatusCheck]:
    """Return what the branch's protection and rulesets require. Neither endpoint needs admin rights."""
    required: list[RequiredStatusCheck] = []
    protection = branch.protection.required_status_checks
    if protection.enforcement_level != "off":
        required += protection.checks or [RequiredStatusCheck(context=name) for name in protection.contexts]

    with suppress(GitHubRefused):  # older servers and some billing plans have no rulesets
        for rule in api.paginate(RulesetRule, f"rules/branches/{quote(branch_name)}"):
            required += rule.parameters.required_status_checks
    return required


def mark_required_jobs(jobs: Sequence[Job], required_checks: Sequence[RequiredStatusCheck]) -> list[Job]:
    """Return the jobs with `required` filled in, and a waiting job for each required check that has not appeared."""
    marked = []
    for job in jobs:
        is_required = any(_satisfies(job, check) for check in required_checks)
        marked.append(job.model_copy(update={"required": is_required}))

    missing_names = []
    for check in required_checks:
        if check.context not in missing_names and not any(_satisfies(job, check) for job in jobs):
            missing_names.append(check.context)
    return marked + [Job(name=name, state="waiting", required=True) for name in missing_names]


def _satisfies(job: Job, check: RequiredStatusCheck) -> bool:
    """Return whether a job has the name that a check requires and, where that can be told, is from the right App."""
    if job.name != check.context:
        return False
    required_app = check.app_id or check.integration_id
    if required_app in (None, _ANY_APP) or job.app_id is None:
        return True
    return job.app_id == required_app

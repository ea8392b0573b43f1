"""`checks plan --matrix`, which lists the jobs that the tests workflow starts: those of each selected suite, and
one for the measurements of each device.
"""

import math
from collections import defaultdict
from typing import TypedDict

from checks.context import RunContext
from checks.core.errors import CannotCheck
from checks.core.hashing import short_hash
from checks.core.policy import Hardware, Policy, Suite
from checks.core.report import Report
from checks.core.shard import MAX_SHARDS
from checks.core.suite_jobs import SuiteJob, jobs_of_suite
from checks.steps.commands.step import selected_commands
from checks.steps.measure.policy import MeasurementPolicy
from checks.steps.measure.step import ci_device, selected_measurements
from checks.steps.mutants.policy import MutantsKeys
from checks.steps.tests.placement import CPU

_GITHUB_HOSTED_RUNNER = "ubuntu-latest"
_SETUP_MINUTES = 30  # for checking out and installing the project
_RUNS_PAST_THE_LIMIT = 4  # a measurement finishes its first two rounds whatever its `seconds`
_RUNS_OF_A_SUITE = 2  # once with the change, and once without it for the proof step


class MatrixJob(TypedDict):
    """One entry of the matrix. templates/checks-tests.yml.j2 reads these keys."""

    name: str
    suite: str
    device: str
    runner: list[str]
    """The job's `runs-on` labels."""
    python: str | None
    """The Python version, if it is not the workflow's usual one."""
    install: str | None
    """The command that installs the project on that runner, if it is not the workflow's usual one."""
    shard: str | None
    services: list[str]
    build: str | None
    """The name of the build that this job shares with others."""
    minutes: int
    analyse: bool
    skip: str
    """The steps that the job leaves out."""


def job_matrix(report: Report, context: RunContext) -> list[MatrixJob]:
    """Return the jobs. A suite runs on its hardware if the policy names runners for that, and otherwise on CPU."""
    policy = context.policy
    command_seconds = sum(command.timeout for command in selected_commands(context).values())
    jobs: list[MatrixJob] = []
    for planned in report.suites:
        suite = policy.suites[planned.name]
        for suite_job in jobs_of_suite(planned.name, suite):
            # The analysis tools and the commands have to run only once, so the first job runs them.
            seconds = _suite_seconds(suite, policy) + (0 if jobs else command_seconds)
            skip = ["lint", "analyse", "commands", "measure"] if jobs else ["lint", "measure"]
            job = _make_job(context, suite_job, suite.hardware, seconds, skip)
            job["services"] = list(suite.services)
            job["analyse"] = not jobs
            jobs.append(job)

    # With `--all`, this is a push to the base branch, which has no base to be compared with.
    if not context.options.all_suites and "measure" not in context.options.skip:
        jobs += _measurement_jobs(context)
    if len(jobs) > MAX_SHARDS:
        raise CannotCheck(
            f"The selected suites need {len(jobs)} jobs, but GitHub allows {MAX_SHARDS}.",
            "Give the suites fewer `shards`, `pythons` or `systems`.",
        )
    if policy.build and policy.build.outputs:
        _share_builds(jobs)
    return jobs


def build_matrix(jobs: list[MatrixJob]) -> list[MatrixJob]:
    """Return one job for each shared build. It needs the same machine as the jobs that use the build."""
    return list({job["build"]: job for job in jobs if job["build"]}.values())


def _make_job(
    context: RunContext, job: SuiteJob, hardware: Hardware | None, seconds: float, skip: list[str]
) -> MatrixJob:
    policy = context.policy
    labels = policy.runner_labels(hardware) if hardware else ()
    device = hardware.label if hardware and labels else CPU
    return MatrixJob(
        name=job.name,
        suite=job.suite,
        device=device,
        runner=list(labels) or [job.system or _GITHUB_HOSTED_RUNNER],
        python=job.python,
        install=policy.device(device).install if labels else None,
        shard=str(job.shard) if job.shard else None,
        services=[],
        build=None,
        minutes=_minutes(policy, seconds),
        analyse=False,
        skip=",".join(dict.fromkeys([*skip, *context.options.skip])),
    )


def _measurement_jobs(context: RunContext) -> list[MatrixJob]:
    measurements_by_device: dict[str, list[MeasurementPolicy]] = defaultdict(list)
    for measurement in selected_measurements(context).values():
        measurements_by_device[ci_device(context, measurement)].append(measurement)

    jobs = []
    for device, measurements in measurements_by_device.items():
        seconds = sum(item.seconds + _RUNS_PAST_THE_LIMIT * item.timeout for item in measurements)
        requests = [item.hardware for item in measurements if item.hardware and device != CPU]
        hardware = max(requests, key=lambda request: request.cards, default=None)
        skip = ["lint", "requirements", "analyse", "tests", "commands", "coverage"]
        jobs.append(_make_job(context, SuiteJob(f"measure-{device}", None, None, None), hardware, seconds, skip))
    return jobs


def _share_builds(jobs: list[MatrixJob]) -> None:
    """Give the jobs that have the same machine and Python one build. A job that is alone builds for itself."""
    jobs_by_build: dict[str, list[MatrixJob]] = defaultdict(list)
    for job in jobs:
        jobs_by_build[f"{job['device']}-{short_hash(job['runner'], job['python'])}"].append(job)
    for name, users in jobs_by_build.items():
        if len(users) > 1:
            for job in users:
                job["build"] = name


def _suite_seconds(suite: Suite, policy: Policy) -> float:
    return _RUNS_OF_A_SUITE * suite.timeout + MutantsKeys.of(policy).mutants.seconds


def _minutes(policy: Policy, seconds: float) -> int:
    build_seconds = _RUNS_OF_A_SUITE * policy.build.timeout if policy.build else 0
    return math.ceil((seconds + build_seconds) / 60) + _SETUP_MINUTES

"""`checks plan --matrix`, which lists the jobs that the tests workflow starts: one for each selected suite, and
one for the measurements of each device.
"""

import math
from collections import defaultdict
from typing import TypedDict

from checks.context import RunContext
from checks.core.policy import Hardware, Policy, Suite
from checks.core.report import Report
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

    suite: str
    device: str
    runner: list[str]
    """The job's `runs-on` labels."""
    install: str | None
    """The command that installs the project on that runner, if it is not the workflow's usual one."""
    minutes: int
    analyse: bool
    skip: str
    """The steps that the job leaves out in a pull request."""


def job_matrix(report: Report, context: RunContext) -> list[MatrixJob]:
    """Return the jobs. A suite runs on its hardware if the policy names runners for that, and otherwise on CPU."""
    policy = context.policy
    measurements_by_device: dict[str, list[MeasurementPolicy]] = defaultdict(list)
    for measurement in selected_measurements(context).values():
        measurements_by_device[ci_device(context, measurement)].append(measurement)
    command_seconds = sum(command.timeout for command in selected_commands(context).values())

    jobs: list[MatrixJob] = []
    for planned in report.suites:
        suite = policy.suites[planned.name]
        job = MatrixJob(
            suite=planned.name,
            device=CPU,
            runner=[_GITHUB_HOSTED_RUNNER],
            install=None,
            minutes=_minutes(policy, _suite_seconds(suite, policy) + (0 if jobs else command_seconds)),
            # The analysis tools and the commands have to run only once, so the first job runs them.
            analyse=not jobs,
            skip="lint,analyse,commands,measure" if jobs else "lint,measure",
        )
        hardware = suite.hardware
        if hardware and policy.device(hardware.label).runners:
            _move_to_hardware(job, hardware, policy)
        jobs.append(job)

    if context.options.all_suites:  # this is a push to the base branch, which has no base to be compared with
        for job in jobs:
            job["skip"] += ",analyse,proof,mutants,compare"
        return jobs
    return jobs + [_measurement_job(device, items, policy) for device, items in measurements_by_device.items()]


def _measurement_job(device: str, measurements: list[MeasurementPolicy], policy: Policy) -> MatrixJob:
    seconds = sum(measurement.seconds + _RUNS_PAST_THE_LIMIT * measurement.timeout for measurement in measurements)
    job = MatrixJob(
        suite=f"measure-{device}",
        device=CPU,
        runner=[_GITHUB_HOSTED_RUNNER],
        install=None,
        minutes=_minutes(policy, seconds),
        analyse=False,
        skip="lint,requirements,analyse,tests,commands,coverage",
    )
    requests = [measurement.hardware for measurement in measurements if measurement.hardware]
    if device != CPU:
        _move_to_hardware(job, max(requests, key=lambda hardware: hardware.cards), policy)
    return job


def _move_to_hardware(job: MatrixJob, hardware: Hardware, policy: Policy) -> None:
    device = policy.device(hardware.label)
    job["device"] = hardware.label
    job["runner"] = [label.replace("{cards}", str(hardware.cards)) for label in device.runners]
    job["install"] = device.install


def _suite_seconds(suite: Suite, policy: Policy) -> float:
    return _RUNS_OF_A_SUITE * suite.timeout + MutantsKeys.of(policy).mutants.seconds


def _minutes(policy: Policy, seconds: float) -> int:
    build_seconds = _RUNS_OF_A_SUITE * policy.build.timeout if policy.build else 0
    return math.ceil((seconds + build_seconds) / 60) + _SETUP_MINUTES

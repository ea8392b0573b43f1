"""`checks plan --matrix`, which lists the jobs that the tests workflow starts: one for each selected suite."""

import math
from typing import TypedDict

from checks.core.policy import Policy, Suite
from checks.core.report import Report
from checks.steps.mutants.policy import MutantsKeys
from checks.steps.tests.placement import CPU

_GITHUB_HOSTED_RUNNER = "ubuntu-latest"
_SETUP_MINUTES = 30  # for checking out and installing the project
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


def job_matrix(report: Report, policy: Policy) -> list[MatrixJob]:
    """Return the jobs. A suite runs on its hardware if the policy names runners for that, and otherwise on CPU."""
    jobs: list[MatrixJob] = []
    for planned in report.suites:
        suite = policy.suites[planned.name]
        job = MatrixJob(
            suite=planned.name,
            device=CPU,
            runner=[_GITHUB_HOSTED_RUNNER],
            install=None,
            minutes=_timeout_minutes(suite, policy),
            # The analysis tools need the project installed and have to run only once, so the first job runs them.
            analyse=not jobs,
        )
        hardware = suite.hardware
        if hardware and policy.device(hardware.label).runners:
            device = policy.device(hardware.label)
            job["device"] = hardware.label
            job["runner"] = [label.replace("{cards}", str(hardware.cards)) for label in device.runners]
            job["install"] = device.install
        jobs.append(job)
    return jobs


def _timeout_minutes(suite: Suite, policy: Policy) -> int:
    seconds = _RUNS_OF_A_SUITE * suite.timeout + MutantsKeys.of(policy).mutants.seconds
    return math.ceil(seconds / 60) + _SETUP_MINUTES

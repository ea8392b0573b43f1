"""`checks plan --matrix`: the jobs that the tests' workflow starts."""

import math

from checks.core.policy import Policy
from checks.core.report import Report
from checks.steps.mutants.policy import MutantsKeys
from checks.steps.tests.placement import CPU

_HOSTED = ("ubuntu-latest",)
_SETUP_MINUTES = 30  # of a job, besides its suite's own limit
_RUNS = 2  # on the head, and for the proof on the base


def job_matrix(report: Report, policy: Policy) -> list[dict[str, object]]:
    """A suite goes to its hardware's runners where the policy names some, and otherwise runs on CPU."""
    jobs: list[dict[str, object]] = []
    for result in report.suites:
        suite = policy.suites[result.name]
        label, runner, install = CPU, list(_HOSTED), None
        if suite.hardware and (device := policy.device(suite.hardware.label)).runners:
            label, install = suite.hardware.label, device.install
            runner = [name.replace("{cards}", str(suite.hardware.cards)) for name in device.runners]
        minutes = math.ceil((_RUNS * suite.timeout + MutantsKeys.of(policy).mutants.seconds) / 60) + _SETUP_MINUTES
        jobs.append({"suite": result.name, "device": label, "runner": runner, "install": install, "minutes": minutes})
        jobs[-1]["analyse"] = len(jobs) == 1  # the tools need the project installed, and once is enough
    return jobs

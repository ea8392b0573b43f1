"""Divides a suite into CI jobs: one for each of its Pythons, systems and shards. The plan and the bot share this."""

import re
from dataclasses import dataclass
from itertools import product

from checks.core.policy import Suite
from checks.core.shard import Shard

# Matches `unit`, `unit (3.12, macos-latest)` and `unit (3.12, 1 of 4)`.
_JOB_NAME = re.compile(r"(?P<suite>\S+)(?: \((?P<variant>.*?)(?:(?:, )?\d+ of \d+)?\))?")


@dataclass(frozen=True)
class SuiteJob:
    suite: str
    python: str | None
    system: str | None
    shard: Shard | None

    @property
    def variant(self) -> str:
        """What the jobs that together run the suite once have in common, such as `3.12, macos-latest`."""
        return ", ".join(filter(None, [self.python, self.system]))

    @property
    def name(self) -> str:
        return job_name(self.suite, self.variant, self.shard)


def jobs_of_suite(name: str, suite: Suite) -> list[SuiteJob]:
    shards = [Shard(number, suite.shards) if suite.shards > 1 else None for number in range(1, suite.shards + 1)]
    combinations = product(suite.pythons or [None], suite.systems or [None], shards)
    return [SuiteJob(name, python, system, shard) for python, system, shard in combinations]


def job_name(suite: str, variant: str, shard: Shard | None) -> str:
    """The name is also that of the job's artifact, which cannot contain a slash."""
    details = ", ".join(filter(None, [variant, shard and f"{shard.number} of {shard.total}"]))
    return f"{suite} ({details})" if details else suite


def split_job_name(name: str) -> tuple[str, str]:
    """Return the suite and the variant in a job's name."""
    match = _JOB_NAME.fullmatch(name)
    return (match["suite"], match["variant"] or "") if match else (name, "")

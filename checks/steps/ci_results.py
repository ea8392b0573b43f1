"""What the bot knows about a pull request's CI jobs. Each step's `merge` reads it.

The author of a pull request controls the jobs, and so their reports. The bot believes them about which tests passed
and which lines ran. It works out the plan, the levels, the threshold, the diff and every displayed command again,
under the base branch's policy.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from checks.context import RunContext
from checks.core.observation import Observation
from checks.core.report import Assist, Finding, Report
from checks.core.rule import RuleCatalog

WaitingReason = Literal["running", "no-run", "conflicts", "awaits-approval"]
_MAX_LINE_NUMBER = 2**31 - 1  # GitHub's API rejects larger numbers


@dataclass(frozen=True)
class Baseline:
    """The reports of every suite on a commit of the base branch."""

    commit: str
    reports: Sequence[Report]
    changed_paths: Collection[str]
    """The paths that differ between that commit and the pull request's head."""


@dataclass(frozen=True)
class CiResults:
    reports: Sequence[Report] = ()
    """The reports that the jobs wrote with `checks run --for-post`. Each job runs one suite."""
    measurement_reports: Sequence[Report] = ()
    """The reports of the jobs that only run measurements, on special hardware."""
    expects_reports: bool = True
    """False if there is nothing to wait for: the base branch has no tests workflow, or the reports have expired."""
    knows_job_names: bool = False
    """Whether the reports come from the tests workflow, so that each suite's `variant` is known."""
    waiting_reason: WaitingReason | None = None
    """Why more reports may still arrive, or None if every job has finished."""
    skipped_suites: Mapping[str, str] = field(default_factory=dict)
    """The suites that a maintainer skipped with `/skip-ci`, each with that maintainer's login."""
    find_baseline: Callable[[], Baseline | None] = lambda: None
    """Downloads the base branch's reports. It is a function because only the coverage step needs them."""
    earlier_assist: Assist | None = None
    """What the language model already said about this commit."""
    earlier_assist_findings: Sequence[Finding] = ()

    @property
    def all_reports(self) -> list[Report]:
        return [*self.reports, *self.measurement_reports]

    @cached_property
    def counted_reports(self) -> list[Report]:
        """The reports without those of the suites that a maintainer skipped."""
        counted = []
        for report in self.reports:
            if not any(suite.name in self.skipped_suites for suite in report.suites):
                counted.append(report)
        return counted


def findings_to_copy(report: Report, rules: RuleCatalog) -> list[Finding]:
    """Return the findings in a job's report that belong to `rules` and that the bot cannot work out by itself."""
    return [finding for finding in report.findings if rules.of_stored_finding(finding.rule).copied_from_ci_job]


def valid_place(context: RunContext, path: str | None, line: int | None) -> tuple[str | None, int | None]:
    """Return as much of a place from an untrusted report as exists in the project."""
    if path not in context.project.files:
        return None, None
    return path, line if line and 1 <= line <= _MAX_LINE_NUMBER else None


def copy_finding(context: RunContext, finding: Finding, **facts: object) -> Observation:
    """Turn a job's finding back into an observation, so that the base branch's policy gives it its level and advice."""
    path, line = valid_place(context, finding.path, finding.line)
    return Observation(
        finding.rule,
        facts,
        path=path,
        line=line,
        detail=finding.detail,
        message=finding.message,
    )

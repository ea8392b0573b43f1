"""The data of the `tests` step, which the coverage, proof and mutants steps also read."""

from dataclasses import dataclass, field

from checks.core.messages import MessageCatalog
from checks.core.observation import Observation
from checks.core.report import LeftOut, SuiteResult
from checks.runner.tracer import SuiteTraces
from checks.runner.variants import SuiteRun
from checks.selection.suites import SuitePlan
from checks.steps.tests.stale_builds import StaleBuild


@dataclass
class TestResults:
    plan: SuitePlan
    suites: list[SuiteResult] = field(default_factory=list)
    """One result for each suite that ran or should have run."""
    suites_left_out: list[LeftOut] = field(default_factory=list)
    """The suites that did not need to run or that the user left out, each with the reason."""
    omits_needed_suites: bool = False
    """True if `--suite`, `--shard`, `/skip-ci` or arguments for pytest may have left out needed tests."""

    # Only `collect` fills these.
    runs: list[SuiteRun] = field(default_factory=list)
    traces: SuiteTraces | None = None
    """What coverage.py recorded. None if coverage was not measured."""
    stale_builds: list[StaleBuild] = field(default_factory=list)

    # Only `merge` fills this.
    ci_observations: list[Observation] = field(default_factory=list)
    """The findings that the CI jobs reported, and what the bot found missing from their reports."""

    @classmethod
    def for_plan(cls, plan: SuitePlan, say: MessageCatalog) -> "TestResults":
        """Return results in which no suite has run yet."""
        left_out = [LeftOut(name=choice.name, reason=say.render(choice.reason)) for choice in plan.left_out]
        return cls(plan, suites_left_out=left_out)

    @property
    def is_pending(self) -> bool:
        """True while the job of some suite has not reported."""
        return any(suite.status == "planned" for suite in self.suites)

    @property
    def is_complete(self) -> bool:
        """True if every suite that the change can affect ran to its end."""
        return not self.omits_needed_suites and all(suite.status in ("passed", "failed") for suite in self.suites)

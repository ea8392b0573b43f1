"""What the steps have found so far, and the `Report` that it becomes."""

from dataclasses import dataclass, field
from datetime import date

from checks.model.change import PullRequest
from checks.model.finding import Observation
from checks.model.report import Comparison, Coverage, LeftOut, Lines, Report, Step, SuiteResult
from checks.rules.verdict import findings, verdict, waived
from checks.steps.settings import Settings
from checks.steps.work import Work


@dataclass
class Draft:
    settings: Settings
    work: Work | None
    pr: PullRequest = field(default_factory=PullRequest)
    steps: list[Step] = field(default_factory=list)
    observations: list[Observation] = field(default_factory=list)
    suggested_title: str | None = None
    suggested_body: str | None = None
    suites: list[SuiteResult] = field(default_factory=list)
    left_out: list[LeftOut] = field(default_factory=list)
    coverage: Coverage | None = None
    lines: Lines | None = None

    def report(self) -> Report:
        policy, work = self.settings.policy, self.work
        found = findings(self.observations, policy, bool(work and work.change.last_commit), self.settings.say)
        reached = verdict(found, self.suites if "tests" in self.steps else ())
        waive = reached != "pass" and policy.is_advisory(date.today())
        return Report(
            verdict="pass" if waive else reached,
            waived_verdict=reached if waive else None,
            findings=waived(found) if waive else found,
            suggested_title=self.suggested_title,
            suggested_body=self.suggested_body,
            impact=work.impact if work else [],
            files=work.files if work else [],
            suites=self.suites,
            coverage=self.coverage,
            steps=self.steps,
            lang=self.settings.say.lang,
            title=self.pr.title,
            target=self.pr.target,
            change=Comparison.model_validate(work.change, from_attributes=True) if work else None,
            scope=work.scope if work else [],
            suites_left_out=self.left_out,
            lines=self.lines,
        )

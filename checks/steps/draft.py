"""What the steps have found so far, and the `Report` that it becomes."""

from dataclasses import dataclass, field
from datetime import date

from checks.model.change import PullRequest
from checks.model.finding import Observation
from checks.model.report import (
    Assist,
    Comparison,
    Coverage,
    LeftOut,
    Lines,
    Mutants,
    Proof,
    Report,
    Step,
    SuiteResult,
    Undoing,
)
from checks.rules.silence import silenced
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
    proof: list[Proof] = field(default_factory=list)
    undoing: Undoing | None = None
    mutants: Mutants | None = None
    assist: Assist | None = None

    def report(self) -> Report:
        policy, work = self.settings.policy, self.work
        has_policy, last_commit = self.settings.found.file is not None, bool(work and work.change.last_commit)
        seen = silenced(self.observations, work.project.source) if work else self.observations
        found = findings(seen, policy, has_policy, last_commit, self.settings.say)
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
            proof=self.proof,
            undoing=self.undoing,
            mutants=self.mutants,
            assist=self.assist,
        )

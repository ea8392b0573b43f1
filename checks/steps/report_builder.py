"""Gathers what the steps find, and builds the `Report`."""

from dataclasses import dataclass, field
from datetime import date
from typing import Any

from checks.context import RunContext
from checks.core.change import PullRequest
from checks.core.observation import Observation
from checks.core.report import (
    Assist,
    BehaviourDifference,
    CommandResult,
    Comparison,
    Coverage,
    Finding,
    InputSearch,
    LeftOut,
    Lines,
    Measurement,
    MeasurementRun,
    Mutants,
    Proof,
    Report,
    SuggestedTests,
    SuiteResult,
    Undoing,
)
from checks.core.silencing import apply_ignore_comments
from checks.core.verdict import decide_verdict, downgrade_errors, make_findings
from checks.settings import Settings
from checks.steps import STEP_NAMES


@dataclass
class ReportBuilder:
    """The report of a run that is still in progress. The fields after `observations` are those of `Report`."""

    settings: Settings
    pull_request: PullRequest
    context: RunContext | None = None
    """None if there is no change to report on, as when `checks lint` checks only a title."""
    files_with_secrets: set[str] = field(default_factory=set)
    """The changed files whose diff must stay out of the report."""
    observations: list[Observation] = field(default_factory=list)
    steps: list[str] = field(default_factory=list)
    suggested_title: str | None = None
    suggested_body: str | None = None
    suites: list[SuiteResult] = field(default_factory=list)
    suites_left_out: list[LeftOut] = field(default_factory=list)
    commands: list[CommandResult] = field(default_factory=list)
    measurements: list[Measurement] = field(default_factory=list)
    measurement_runs: list[MeasurementRun] = field(default_factory=list)
    coverage: Coverage | None = None
    lines: Lines | None = None
    proof: list[Proof] = field(default_factory=list)
    undoing: Undoing | None = None
    mutants: Mutants | None = None
    differences: list[BehaviourDifference] = field(default_factory=list)
    input_search: InputSearch | None = None
    suggested_tests: SuggestedTests | None = None
    assist: Assist | None = None

    @classmethod
    def for_context(cls, context: RunContext) -> "ReportBuilder":
        return cls(context.settings, context.pull_request, context)

    def build(self) -> Report:
        findings = self._findings()
        # `checks plan` lists suites without running them, which does not make its report incomplete.
        required_suites = self.suites if "tests" in self.steps else []
        verdict = decide_verdict(
            findings, [*required_suites, *self.commands, *self.measurement_runs], self.settings.rules
        )
        waived_verdict = None
        if verdict != "pass" and self.settings.policy.is_advisory(date.today()):
            waived_verdict, verdict = verdict, "pass"
            findings = downgrade_errors(findings)
        return Report(
            verdict=verdict,
            waived_verdict=waived_verdict,
            findings=findings,
            steps=sorted(self.steps, key=STEP_NAMES.index),
            lang=self.settings.say.lang,
            title=self.pull_request.title,
            target=self.pull_request.target,
            suggested_title=self.suggested_title,
            suggested_body=self.suggested_body,
            suites=self.suites,
            suites_left_out=self.suites_left_out,
            commands=self.commands,
            measurements=self.measurements,
            measurement_runs=self.measurement_runs,
            coverage=self.coverage,
            lines=self.lines,
            proof=self.proof,
            undoing=self.undoing,
            mutants=self.mutants,
            differences=self.differences,
            input_search=self.input_search,
            suggested_tests=self.suggested_tests,
            assist=self.assist,
            **self._change_fields(),
        )

    def _findings(self) -> list[Finding]:
        settings, observations, already_merged = self.settings, self.observations, False
        if self.context:
            observations = list(apply_ignore_comments(observations, settings.rules, self.context.project.source))
            already_merged = self.context.change.last_commit
        return make_findings(observations, settings.rules, settings.found_policy, settings.say, already_merged)

    def _change_fields(self) -> dict[str, Any]:
        """Return the fields of the report that describe the change itself."""
        if self.context is None:
            return {}
        scope = []
        for file in self.context.scope:
            scope.append(file.model_copy(update={"hunks": None}) if file.path in self.files_with_secrets else file)
        return {
            "pytest_args": list(self.context.options.pytest_args),
            "change": Comparison.model_validate(self.context.change, from_attributes=True),
            "files": self.context.files,
            "scope": scope,
            "impact": self.context.impact,
        }

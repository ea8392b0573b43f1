"""Turns observations into findings, and decides the verdict."""

from collections.abc import Iterable, Sequence
from typing import get_args

from checks.core.messages import MessageCatalog
from checks.core.observation import Observation
from checks.core.policy import FoundPolicy
from checks.core.report import CommandResult, Finding, MeasurementRun, SuiteResult, Verdict
from checks.core.rule import Level, RuleCatalog


def make_findings(
    observations: Iterable[Observation],
    rules: RuleCatalog,
    found_policy: FoundPolicy,
    say: MessageCatalog,
    already_merged: bool = False,
) -> list[Finding]:
    """Give each observation its level and its message, and drop those whose rule the policy turns off.

    Errors come first, and test results come first within each level. `already_merged` is true when the change is the
    last commit of the base branch. Only its test results can then block, because the rest can no longer be edited.
    """
    policy = found_policy.policy
    enabled = []
    for observation in observations:
        level = policy.level_of(rules[observation.rule])
        if level != "off":
            enabled.append((observation, level))
    rules_with_findings = {observation.rule for observation, _ in enabled}

    findings = []
    for observation, level in enabled:
        rule = rules[observation.rule]
        may_block = (
            observation.may_block
            and rule.can_block
            and (rule.blocks_without_policy or found_policy.file is not None)
            and (rule.is_test_result or not already_merged)
            and rule.downgraded_by not in rules_with_findings
        )
        if level == "error" and not may_block:
            level = "warning"
        findings.append(_make_finding(observation, level, say))

    def display_order(finding: Finding) -> tuple[int, bool]:
        return get_args(Level).index(finding.level), not rules[finding.rule].is_test_result

    return sorted(dict.fromkeys(findings), key=display_order)


def _make_finding(observation: Observation, level: Level, say: MessageCatalog) -> Finding:
    return Finding(
        rule=observation.rule,
        level=level,
        message=observation.message or say(f"{observation.rule}.{observation.case}", **observation.facts),
        fix=say(observation.fix or f"{observation.rule}.fix", **observation.facts),
        path=observation.path,
        line=observation.line,
        detail=observation.detail,
    )


def decide_verdict(
    findings: Sequence[Finding], runs: Sequence[SuiteResult | CommandResult | MeasurementRun], rules: RuleCatalog
) -> Verdict:
    """Return `fail` if there is an error, `incomplete` if something was not checked, and otherwise `pass`.

    `runs` are the suites, commands and measurements that should have run.
    """
    if any(finding.level == "error" for finding in findings):
        return "fail"
    if any(rules[finding.rule].makes_incomplete for finding in findings):
        return "incomplete"
    if any(run.status in ("skipped", "planned") for run in runs):
        return "incomplete"
    return "pass"


def downgrade_errors(findings: Sequence[Finding]) -> list[Finding]:
    """Return the findings with every error turned into a warning, as an advisory policy shows them."""
    downgraded = []
    for finding in findings:
        if finding.level == "error":
            finding = finding.model_copy(update={"level": "warning"})
        downgraded.append(finding)
    return downgraded

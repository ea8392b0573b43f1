"""Gives observations their levels and words, and reaches the verdict."""

from collections.abc import Iterable, Sequence
from typing import get_args

from checks.model.finding import INCOMPLETE_RULES, Level, Observation
from checks.model.policy import Policy
from checks.model.report import Finding, SuiteResult, Verdict
from checks.model.words import Words


def findings(
    observations: Iterable[Observation], policy: Policy, has_policy: bool, last_commit: bool, say: Words
) -> list[Finding]:
    """Errors first, and tests before all else. A commit that has already landed can only be faulted by its tests."""
    observations = list(observations)
    advisory: tuple[str, ...] = ("assist-", "mutant-") if has_policy else ("assist-", "mutant-", "proof-", "code-")
    if policy.level("tests-stale-build") != "off" and any(seen.rule == "tests-stale-build" for seen in observations):
        advisory += ("tests-failed", "tests-flaky", "tests-collection", "tests-crash")  # they tested the old code
    found = []
    for seen in observations:
        if (level := policy.level(seen.rule)) == "off":
            continue
        landed = last_commit and not seen.rule.startswith("tests-")
        if level == "error" and (not seen.may_block or landed or seen.rule.startswith(advisory)):
            level = "warning"
        message = seen.message or say(f"{seen.rule}.{seen.case}", **seen.facts)
        fix = say(seen.fix or f"{seen.rule}.fix", **seen.facts)
        found.append(
            Finding(
                rule=seen.rule,
                level=level,
                message=message,
                fix=fix,
                path=seen.path,
                line=seen.line,
                detail=seen.detail,
            )
        )
    return sorted(
        dict.fromkeys(found),
        key=lambda finding: (get_args(Level).index(finding.level), not finding.rule.startswith("tests-")),
    )


def verdict(found: Sequence[Finding], suites: Sequence[SuiteResult]) -> Verdict:
    """`suites` are those that were due to run."""
    if any(finding.level == "error" for finding in found):
        return "fail"
    if any(finding.rule in INCOMPLETE_RULES for finding in found):
        return "incomplete"
    return "incomplete" if any(suite.status in ("skipped", "planned") for suite in suites) else "pass"


def waived(found: Sequence[Finding]) -> list[Finding]:
    """The same findings under an advisory policy, where nothing blocks."""
    return [
        finding.model_copy(update={"level": "warning"}) if finding.level == "error" else finding for finding in found
    ]

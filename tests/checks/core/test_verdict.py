"""Levels and order of the findings."""

from pathlib import Path

from checks.config.registry import all_rules
from checks.core.observation import Observation
from checks.core.policy import FoundPolicy, Policy
from checks.core.verdict import make_findings
from tests.checks.explain.logs import words

SEEN = [Observation(rule) for rule in ("title-format", "code-undefined", "title-subject", "tests-failed")]


def levels(has_policy):
    found_policy = FoundPolicy(Policy(), Path("checks.toml") if has_policy else None)
    return [(each.rule, each.level) for each in make_findings(SEEN, all_rules(), found_policy, words())]


def test_errors_come_first_and_of_those_the_tests():
    assert [rule for rule, _ in levels(True)] == ["tests-failed", "code-undefined", "title-subject", "title-format"]


def test_a_finding_about_code_blocks_only_under_a_policy():
    assert [dict(levels(has_policy))["code-undefined"] for has_policy in (True, False)] == ["error", "warning"]

"""Levels and order of the findings."""

from checks.model.finding import Observation
from checks.model.policy import Policy
from checks.rules.verdict import findings
from tests.checks.explain.logs import words

SEEN = [Observation(rule) for rule in ("title-format", "code-undefined", "title-subject", "tests-failed")]


def levels(has_policy):
    return [(each.rule, each.level) for each in findings(SEEN, Policy(), has_policy, False, words())]


def test_errors_come_first_and_of_those_the_tests():
    assert [rule for rule, _ in levels(True)] == ["tests-failed", "code-undefined", "title-subject", "title-format"]


def test_a_finding_about_code_blocks_only_under_a_policy():
    assert [dict(levels(has_policy))["code-undefined"] for has_policy in (True, False)] == ["error", "warning"]

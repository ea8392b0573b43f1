"""The rules about test results. docs/rules/tests.md describes them."""

from functools import partial

from checks.core.rule import Rule, RuleCatalog

# Every `tests-*` rule. Its findings start with the name of a test or a suite, which tells them apart.
_tests_rule = partial(Rule, is_test_result=True, needs_ci_results=True, identified_by="first-code-span")
# A rule that needs pytest to run. The bot runs no tests, so it copies these findings from the CI jobs.
_pytest_rule = partial(_tests_rule, copied_from_ci_job=True)
# Tests that ran on an outdated build tested the old code, so their failures say nothing about the change.
_failure_rule = partial(_pytest_rule, downgraded_by="tests-stale-build")

RULES = RuleCatalog(
    [
        _failure_rule("tests-failed", "error", remedy="rerun-command"),
        _failure_rule("tests-flaky", "error"),
        _failure_rule("tests-collection", "error"),
        _failure_rule("tests-crash", "error"),
        _pytest_rule("tests-timeout", "error"),
        _pytest_rule("tests-none", "error"),
        _pytest_rule("tests-foreign", "error"),
        _pytest_rule("tests-stale-build", "warning", makes_incomplete=True),
        _pytest_rule("tests-cov-ignored", "warning", makes_incomplete=True),
        _pytest_rule("tests-skipped", "warning"),
        _pytest_rule("tests-tolerated", "warning"),
        _pytest_rule("tests-untraced", "note"),
        _tests_rule("tests-missing", "warning"),
        _tests_rule("tests-hardware", "warning"),
        _tests_rule("tests-unassigned", "warning"),
        _tests_rule("tests-fallback", "note"),
        Rule("run-policy", "warning"),
        Rule("run-no-sandbox", "note", copied_from_ci_job=True),
    ]
)

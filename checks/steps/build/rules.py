"""The rule about the project's build. docs/rules/build.md describes it."""

from checks.core.rule import Rule, RuleCatalog

RULES = RuleCatalog(
    [
        Rule(
            "build-failed",
            "error",
            is_test_result=True,
            shown_in_terminal=True,
            copied_from_ci_job=True,
            needs_ci_results=True,
        )
    ]
)

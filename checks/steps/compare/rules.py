"""The rules about changes in behaviour. docs/rules/compare.md describes them."""

from checks.core.rule import Rule, RuleCatalog

RULES = RuleCatalog(
    [
        Rule("behaviour-changed", "warning", can_be_ignored=True, needs_ci_results=True),
    ]
)

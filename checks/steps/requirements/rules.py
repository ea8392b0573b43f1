"""The rules about what a diff must and must not contain. docs/rules/requirements.md describes them."""

from checks.core.rule import Rule, RuleCatalog

RULES = RuleCatalog(
    [
        Rule("requirement-unmet", "error", identified_by="message"),
        Rule("requirement-conflict-marker", "error"),
        Rule("requirement-private-key", "error"),
    ]
)

"""The rules about a language model's review. docs/rules/assist.md describes them."""

from checks.core.rule import Rule, RuleCatalog

RULES = RuleCatalog(
    [
        Rule("assist-suspect", "note", can_block=False),
        Rule("assist-unavailable", "note", can_block=False),
    ]
)

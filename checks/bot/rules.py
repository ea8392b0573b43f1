"""The rules that only the bot applies, because they need facts from GitHub. docs/rules/bot.md describes them."""

from checks.core.rule import Rule, RuleCatalog

RULES = RuleCatalog(
    [
        Rule("title-original", "error", remedy="suggested-title"),
        Rule("approval-required", "error"),
        Rule("approval-guarded", "error"),
        Rule("agreement-unsigned", "error"),
        Rule("agreement-signoff", "error"),
        Rule("setup-missing", "warning", makes_incomplete=True),
        Rule("results-expired", "note"),
        Rule("run-stopped", "error"),
    ]
)

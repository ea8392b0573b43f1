"""The rules about code. docs/rules/analyse.md describes them."""

from functools import partial

from checks.core.rule import Rule, RuleCatalog

_code_rule = partial(Rule, blocks_without_policy=False, can_be_ignored=True, identified_by="message")
# External tools need the project's packages installed, so they run in a CI job and never in the bot.
_tool_rule = partial(_code_rule, copied_from_ci_job=True, needs_ci_results=True)

RULES = RuleCatalog(
    [
        _tool_rule("code-undefined", "error"),
        _tool_rule("code-lint", "warning"),
        _tool_rule("code-type", "warning"),
        _code_rule("code-fallback", "warning"),
        _code_rule("code-test-weakened", "warning"),
        _code_rule("code-api", "warning"),
        _code_rule("code-missing", "warning", makes_incomplete=True),
        _code_rule("code-pending", "note", makes_incomplete=True, is_pending=True),
        _code_rule("code-unanalysed", "note"),
        _code_rule("code-silenced", "note", copied_from_ci_job=True),
        Rule("description-symbol", "warning", identified_by="message"),
    ]
)

"""The rules about the policy's commands. docs/rules/commands.md describes them."""

from functools import partial

from checks.core.rule import Rule, RuleCatalog

_command_rule = partial(Rule, needs_ci_results=True, identified_by="first-code-span")

RULES = RuleCatalog(
    [
        _command_rule("command-failed", "error", shown_in_terminal=True, is_test_result=True),
        _command_rule("command-test-failed", "error", is_test_result=True),
        _command_rule("command-rewrote-files", "error", shown_in_terminal=True),
        _command_rule("command-diagnostic", "warning", identified_by="message", can_be_ignored=True),
        _command_rule("command-missing", "warning", makes_incomplete=True),
    ]
)

"""The rules about mutation testing. docs/rules/mutants.md describes them."""

from checks.core.rule import Rule, RuleCatalog

RULES = RuleCatalog(
    [
        # A mutant can be equivalent to the original code, so a survivor never blocks.
        Rule(
            "mutant-survived",
            "warning",
            can_block=False,
            can_be_ignored=True,
            copied_from_ci_job=True,
            needs_ci_results=True,
            detail_kind="diff",
        ),
    ]
)

"""The rules about patch coverage. docs/rules/coverage.md describes them."""

from functools import partial

from checks.core.rule import Rule, RuleCatalog

_coverage_rule = partial(Rule, needs_ci_results=True)

RULES = RuleCatalog(
    [
        _coverage_rule("coverage-threshold", "error"),
        _coverage_rule("coverage-component", "error", identified_by="first-code-span"),
        _coverage_rule("coverage-drop", "error"),
        _coverage_rule("coverage-ambiguous", "warning"),
        _coverage_rule("coverage-stale", "warning"),
        _coverage_rule(
            "coverage-missed",
            "note",
            repeats_coverage_table=True,
            coloured_in_diff=True,
            shown_inline_with="coverage-threshold",
        ),
        _coverage_rule("coverage-unmeasured", "note", repeats_coverage_table=True),
    ]
)

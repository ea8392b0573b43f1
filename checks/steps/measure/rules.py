"""The rules about measurements. docs/rules/measure.md describes them."""

from functools import partial

from checks.core.rule import Rule, RuleCatalog

_measurement_rule = partial(Rule, needs_ci_results=True, identified_by="first-code-span")

RULES = RuleCatalog(
    [
        _measurement_rule("measurement-moved", "error"),
        _measurement_rule("measurement-failed", "error"),
        _measurement_rule("measurement-missing", "warning", makes_incomplete=True),
        _measurement_rule("measurement-explained", "note"),
    ]
)

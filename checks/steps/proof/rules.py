"""The rules about whether a fix has a regression test. docs/rules/proof.md describes them."""

from functools import partial

from checks.core.rule import Rule, RuleCatalog

_proof_rule = partial(Rule, blocks_without_policy=False, needs_ci_results=True)

RULES = RuleCatalog(
    [
        _proof_rule("proof-unnoticed", "warning", detail_kind="command"),
        _proof_rule("proof-unknown", "warning"),
        _proof_rule("proof-weak", "note"),
    ]
)

"""The rules about titles and descriptions. docs/rules/lint.md describes them."""

from functools import partial

from checks.core.rule import Rule, RuleCatalog

_title_rule = partial(Rule, remedy="suggested-title")
_description_rule = partial(Rule, identified_by="message")

RULES = RuleCatalog(
    [
        _title_rule("title-tag", "error"),
        _title_rule("title-subject", "error"),
        _title_rule("title-cherry-pick", "error"),
        _title_rule("title-spelling", "warning"),
        _title_rule("title-unlisted", "warning"),
        _title_rule("title-format", "note"),
        _title_rule("title-absent", "note"),
        _description_rule("description-missing", "error", remedy="suggested-description"),
        _description_rule("description-empty", "error", remedy="suggested-description"),
        _description_rule("description-accuracy", "warning"),
        _description_rule("description-absent", "note", remedy="suggested-description"),
        Rule("checklist-untrue", "warning"),
    ]
)

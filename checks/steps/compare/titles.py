"""Recognises the title of a change that promises to keep the behaviour as it is: a refactoring or an optimisation."""

import re

from checks.steps.proof.fix_title import is_fix, split_leading_tags

_KINDS = (
    r"refactor(?:s|ed|ing)?|optimi[sz](?:e[sd]?|ations?)|perf(?:ormance)?|clean[ -]?up|simplif(?:y|ie[sd])|speed[ -]?up"
)
# Matches a tag such as `[Refactor]` or `[Optimization]`.
_TAG = re.compile(rf"[\[【]\s*(?:{_KINDS})\s*[\]】]", re.IGNORECASE)
# Matches the start of "Refactor it", "perf(cart): ..." or "重构...". A `!` marks a breaking change.
_VERB = re.compile(rf"[\s:]*(?:(?:{_KINDS})\b(?![-.]\w|(?:\([^)]*\))?!)|重构|优化)", re.IGNORECASE)


def keeps_behaviour(title: str | None) -> bool:
    if not title or is_fix(title):
        return False
    tags, rest = split_leading_tags(title)
    return bool(_TAG.search(tags) or _VERB.match(rest))

"""Matches the tags in a title against the policy's list, and suggests tags for a title that has none.

A tag is the `BugFix` in `[BugFix] Free the pages`, or the type `fix` in `fix: free the pages`.
"""

import re
from collections.abc import Sequence

from checks.steps.lint.policy import TitlePolicy
from checks.steps.lint.text import differ_by_one_typo, normalize

_MIN_LENGTH_FOR_TYPOS = 4  # shorter tags are too alike: `GPU` is not a typo for `XPU`, nor is `CE` one for `CI`
_MAX_SUGGESTED_TAGS = 3


def resolve_tag(written: str, policy: TitlePolicy) -> str | None:
    """Return the policy's spelling of the tag that the author wrote, or None if the policy does not know the tag.

    The author may have used another case or spacing, an alias, or a spelling with one typo.
    """
    if written in policy.listed:
        return written

    tags_by_spelling = {normalize(alias): tag for alias, tag in policy.aliases.items()}
    for tag in (policy.cherry_pick_tag, *policy.listed):
        tags_by_spelling[normalize(tag)] = tag
    normalized = normalize(written)
    if normalized in tags_by_spelling:
        return tags_by_spelling[normalized]

    similar_tags = set()
    for spelling, tag in tags_by_spelling.items():
        if len(spelling) >= _MIN_LENGTH_FOR_TYPOS and differ_by_one_typo(normalized, spelling):
            similar_tags.add(tag)
    return similar_tags.pop() if len(similar_tags) == 1 else None


def suggest_tags(title: str, path_tags: Sequence[str], policy: TitlePolicy) -> list[str]:
    """Return at least one of the policy's tags for a title, the best first.

    `path_tags` are the tags that the policy's `[impact]` table gives to the changed files.
    """
    keyword_tags = []
    for tag, pattern in policy.keywords.items():
        # With ASCII word boundaries, `\bmtp\b` is also found between Chinese characters, as in `修复mtp的问题`.
        if re.search(pattern, title, re.IGNORECASE | re.ASCII):
            keyword_tags.append(tag)

    # The first keyword usually gives the kind of change, and the first path gives the part of the project.
    candidates = [*keyword_tags[:1], *path_tags[:1], *keyword_tags[1:]]
    listed_candidates = [tag for tag in dict.fromkeys(candidates) if tag in policy.listed]
    if listed_candidates:
        return listed_candidates[:_MAX_SUGGESTED_TAGS]
    if policy.default_tag in policy.listed:
        return [policy.default_tag]
    return [policy.listed[-1]]

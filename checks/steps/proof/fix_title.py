"""Recognises the title of a bug fix. Only a bug fix is required to have a regression test."""

import re

# Matches the tags at the start of a title, such as `[Cherry-Pick][BugFix]`. Chinese titles may use `【】`.
_LEADING_TAGS = re.compile(r"(?:\s*[\[【][^\]】]*[\]】])*")
# Matches `[Fix]`, `[Bug]`, `[BugFix]`, `[Bug Fix]` or `[Hotfix]`.
_FIX_TAG = re.compile(r"[\[【]\s*(?:(?:bug|hot)[ _-]?)?(?:fix|bug)\s*[\]】]", re.IGNORECASE)
# Matches `[Docs]`, `[CI]` or `[Test]`. A title such as "[Docs] Fix a typo" is not about a bug in the code.
_NON_CODE_TAG = re.compile(r"[\[【]\s*(?:docs?|ci|tests?)\s*[\]】]", re.IGNORECASE)
# Matches the start of "Fix the limit", "Fixed it", "fix(cart): ..." or "修复...", but not "Fixture" or "fix.py".
_FIX_VERB = re.compile(r"[\s:]*(?:(?:bug|hot)?fix(?:e[sd])?\b(?![-.]\w)|修复)", re.IGNORECASE)


def split_leading_tags(title: str) -> tuple[str, str]:
    """Return the tags at the start of a title, and the rest of it."""
    leading_tags = _LEADING_TAGS.match(title)
    tags = leading_tags[0] if leading_tags else ""
    return tags, title.removeprefix(tags)


def is_fix(title: str | None) -> bool:
    if not title:
        return False
    tags, rest = split_leading_tags(title)
    if _FIX_TAG.search(tags):
        return True
    if _NON_CODE_TAG.search(tags):
        return False
    return bool(_FIX_VERB.match(rest))

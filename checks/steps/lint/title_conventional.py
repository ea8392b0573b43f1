"""Checks and corrects a title in the style of Conventional Commits, such as `fix(server)!: close the pool`.

The policy lists the allowed types, such as `fix`, as its tags.
"""

import re
from collections.abc import Sequence

from checks.core.observation import Observation
from checks.steps.lint.policy import TitlePolicy
from checks.steps.lint.tags import resolve_tag, suggest_tags
from checks.steps.lint.title_parts import BRACKETED_TAG, TitleReview, complete_subject, has_words

# "fix(server)!: close the pool". Wrong spacing and a Chinese colon match too, so that they can be corrected.
_CONVENTIONAL_TITLE = re.compile(r"(?P<type>\w+)\s*(?P<scope>\([^()]*\))?\s*(?P<breaking>!?)\s*[:：]\s*(?P<subject>.*)")


def review_conventional_title(
    title: str, policy: TitlePolicy, path_tags: Sequence[str], changed_paths: Sequence[str]
) -> TitleReview:
    """Check `title`, which has no stray whitespace. `review_title` describes the other arguments."""
    match = _CONVENTIONAL_TITLE.fullmatch(title)
    listed_type = resolve_tag(match["type"], policy) if match else None
    if match is None or listed_type not in policy.listed:
        return _review_title_without_type(title, policy, path_tags, changed_paths)

    scope = match["scope"] or ""
    if not scope.strip("() "):
        scope = ""
    after_type = f"{scope}{match['breaking']}: "
    subject = match["subject"]

    observations = []
    has_tag = True
    if match["type"] != listed_type:
        observations.append(Observation("title-spelling", {"written": match["type"], "tag": listed_type}))
    if not has_words(subject):
        observations.append(Observation("title-subject"))
    elif title != f"{match['type']}{after_type}{subject}":
        observations.append(Observation("title-tag", {"example": f"{listed_type}{after_type}"}, case="conventional"))
        has_tag = False

    if not observations:
        return TitleReview(has_tag=True)
    suggestion = f"{listed_type}{after_type}{complete_subject(subject, changed_paths)}"
    return TitleReview(observations, suggestion, has_tag)


def _review_title_without_type(
    title: str, policy: TitlePolicy, path_tags: Sequence[str], changed_paths: Sequence[str]
) -> TitleReview:
    """Report the missing type and suggest one. A title such as `[Docs] Explain it` becomes `docs: Explain it`."""
    bracketed = BRACKETED_TAG.match(title)
    suggested_type = resolve_tag(bracketed["name"], policy) if bracketed else None
    if bracketed and suggested_type in policy.listed:
        subject = title[bracketed.end() :].lstrip(" :")
    else:
        suggested_type = suggest_tags(title, path_tags, policy)[0]
        subject = title
    observation = Observation("title-tag", {"example": f"{suggested_type}: "}, case="conventional")
    suggestion = f"{suggested_type}: {complete_subject(subject, changed_paths)}"
    return TitleReview([observation], suggestion, has_tag=False)

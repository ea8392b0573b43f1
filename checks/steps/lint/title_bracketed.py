"""Checks and corrects a title of the style "tags", such as `[BugFix][KVCache] Free the pages`.

A pull request for a release branch must also start with the cherry-pick tag and refer to the original pull request,
as in `[Cherry-Pick][BugFix] Free the pages (#123)`.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from checks.core.change import PullRequest
from checks.core.observation import Observation
from checks.steps.lint.policy import TitlePolicy
from checks.steps.lint.tags import resolve_tag, suggest_tags
from checks.steps.lint.title_parts import (
    BRACKETED_TAG,
    REFERENCE,
    SEPARATOR,
    TitleReview,
    complete_subject,
    has_words,
)

# A suggested title has this in place of the original's number, if that is unknown. It does not pass the rules.
ORIGINAL_PLACEHOLDER = "(#<original PR>)"

# A mention of the original pull request, such as "cherry-pick of #7756", but not a version as in "backport 2.6".
_MENTION_OF_ORIGINAL = re.compile(
    r"(?:cherry.?pick(?:ed)?|backport|devPR|\bcp)\W{0,3}(?:of|from)?\W{0,3}(?:PR)?\W{0,3}"
    r"(?P<number>\d{1,9})(?!\w|\.\d)",
    re.IGNORECASE,
)
_COMMON_FIRST_WORDS = (
    "add ",
    "change ",
    "delete ",
    "fix ",
    "improve ",
    "make ",
    "optimise ",
    "optimize ",
    "refactor ",
    "remove ",
    "support ",
    "update ",
    "use ",
)


@dataclass(frozen=True)
class _ParsedTitle:
    tags: list[str]
    """The tags without brackets. A tag that the policy knows has the policy's spelling."""
    subject: str
    misspellings: list[Observation]


def review_bracketed_title(
    title: str, pr: PullRequest, policy: TitlePolicy, path_tags: Sequence[str], changed_paths: Sequence[str]
) -> TitleReview:
    """Check `title`, which is the title of `pr` without stray whitespace. `review_title` describes the arguments."""
    parsed = _parse(title, policy)
    observations = list(parsed.misspellings)
    # These two are corrected step by step, and become the suggested title.
    tags = parsed.tags
    subject = parsed.subject

    if not tags:
        tags = suggest_tags(title, path_tags, policy)
        subject = _capitalize(subject)
        observations.append(Observation("title-tag", {"example": _in_brackets(tags[:1])}))
    elif not has_words(subject):
        observations.append(Observation("title-subject"))
    subject = complete_subject(subject, changed_paths)

    if set(tags).isdisjoint(policy.listed):
        listed_tag = suggest_tags(title, path_tags, policy)[0]
        observations.append(Observation("title-unlisted", {"written": _in_brackets(tags), "tag": f"[{listed_tag}]"}))
        tags = [listed_tag, *tags]

    is_valid_cherry_pick = None
    if policy.is_release_branch(pr.target):
        problems = _cherry_pick_problems(title, subject, pr, policy)
        observations += problems
        is_valid_cherry_pick = not problems
        tags = [*tags, policy.cherry_pick_tag]
        subject = _with_reference_to_original(subject, f"{title}\n{pr.body or ''}")

    if observations and policy.cherry_pick_tag in tags:
        tags = [policy.cherry_pick_tag, *tags]  # the title must be corrected anyway, so this tag moves to the front
    unique_tags = list(dict.fromkeys(tags))
    corrected = f"{_in_brackets(unique_tags)} {subject}"
    suggestion = None if corrected == title else corrected
    if suggestion and not observations:
        observations.append(Observation("title-format"))
    return TitleReview(observations, suggestion, bool(parsed.tags), is_valid_cherry_pick)


def _parse(title: str, policy: TitlePolicy) -> _ParsedTitle:
    tags = []
    misspellings = []
    position = 0
    while match := BRACKETED_TAG.match(title, position):
        position = match.end()
        known_tag = resolve_tag(match["name"], policy)
        tags.append(known_tag or match["name"].strip())
        if known_tag and match["with_brackets"] != f"[{known_tag}]":
            facts = {"written": match["with_brackets"], "tag": f"[{known_tag}]"}
            misspellings.append(Observation("title-spelling", facts))
    subject = SEPARATOR.sub("", title[position:], count=1)
    return _ParsedTitle(tags, subject, misspellings)


def _cherry_pick_problems(title: str, subject: str, pr: PullRequest, policy: TitlePolicy) -> list[Observation]:
    required_tag = f"[{policy.cherry_pick_tag}]"
    facts = {"target": pr.target, "tag": required_tag}
    problems = []
    if not title.startswith(required_tag):
        problems.append(Observation("title-cherry-pick", facts, case="tag"))
    if not REFERENCE.search(subject):
        problems.append(Observation("title-cherry-pick", facts, case="citation"))
    return problems


def _with_reference_to_original(subject: str, title_and_description: str) -> str:
    """Return `subject` with a reference. If it has none, look for the number in the rest of the pull request."""
    if REFERENCE.search(subject):
        return subject
    mention = _MENTION_OF_ORIGINAL.search(title_and_description)
    reference = f"(#{mention['number']})" if mention else ORIGINAL_PLACEHOLDER
    return f"{subject.removesuffix(ORIGINAL_PLACEHOLDER).rstrip()} {reference}"


def _in_brackets(tags: Sequence[str]) -> str:
    return "".join(f"[{tag}]" for tag in tags)


def _capitalize(subject: str) -> str:
    """Capitalize the first word if it is a common verb. Any other word may be an identifier, whose case matters."""
    if subject.startswith(_COMMON_FIRST_WORDS):
        return subject[0].upper() + subject[1:]
    return subject

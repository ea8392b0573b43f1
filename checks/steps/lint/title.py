"""Checks a pull request's title against the style that the policy names, and suggests a corrected title."""

import re
from collections.abc import Sequence

from checks.core.change import Commit, PullRequest
from checks.core.observation import Observation
from checks.steps.lint.policy import TitlePolicy
from checks.steps.lint.rules import RULES
from checks.steps.lint.title_bracketed import review_bracketed_title
from checks.steps.lint.title_conventional import review_conventional_title
from checks.steps.lint.title_parts import REFERENCE, TitleReview

# The title that git and GitHub give to a revert, such as: Revert "[CI] Run it". It passes in every style.
_REVERT = re.compile(r'(?:Revert|Reapply) ["“].+["”]')
# Tabs, line breaks, no-break spaces and any other whitespace except the ordinary space.
_UNUSUAL_WHITESPACE = re.compile(r"[^\S ]+")
# The subjects of the commits that `git rebase --autosquash` folds into others.
_AUTOSQUASH_PREFIXES = ("fixup! ", "squash! ", "amend! ")


def review_title(
    pr: PullRequest, policy: TitlePolicy, path_tags: Sequence[str] = (), changed_paths: Sequence[str] = ()
) -> TitleReview:
    """Check the title of `pr`. The last two arguments only improve the suggested title.

    `path_tags` are the tags that the policy's `[impact]` table gives to the `changed_paths`.
    """
    if policy.style == "none":
        return TitleReview()
    if pr.title is None:
        return TitleReview([Observation("title-absent")])
    title = _without_stray_whitespace(pr.title)
    if _REVERT.match(title):
        return TitleReview(has_tag=True)
    if policy.style == "conventional":
        return review_conventional_title(title, policy, path_tags, changed_paths)
    return review_bracketed_title(title, pr, policy, path_tags, changed_paths)


def title_from_commits(commits: Sequence[Commit], policy: TitlePolicy) -> str | None:
    """Choose a commit subject to serve as the title of a branch that has no pull request yet.

    Return the first subject that passes the rules, or else the first subject. Later commits tend to be small
    corrections with subjects such as `wip`.
    """
    subjects = [commit.subject for commit in commits if not commit.subject.startswith(_AUTOSQUASH_PREFIXES)]
    for subject in subjects:
        review = review_title(PullRequest(subject), policy)
        if all(RULES[observation.rule].level != "error" for observation in review.observations):
            return subject
    return subjects[0] if subjects else None


def cited_originals(pr: PullRequest, policy: TitlePolicy) -> list[int]:
    """Return the numbers of the pull requests that a cherry-pick to a release branch names in its title."""
    title = (pr.title or "").strip()
    if not policy.is_release_branch(pr.target) or _REVERT.match(title):
        return []
    numbers = [int(reference["number"]) for reference in REFERENCE.finditer(title)]
    return list(dict.fromkeys(numbers))


def _without_stray_whitespace(title: str) -> str:
    """Remove the invisible characters that come with pasted text."""
    title = title.replace("\N{ZERO WIDTH SPACE}", "").replace("\N{ZERO WIDTH NO-BREAK SPACE}", "")
    return _UNUSUAL_WHITESPACE.sub(" ", title).strip()

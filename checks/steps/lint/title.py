"""Checks a title and corrects it, in the style that the policy names."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from checks.core.change import Commit, PullRequest
from checks.core.observation import Observation
from checks.core.paths import PathSet
from checks.steps.lint.policy import TitlePolicy
from checks.steps.lint.rules import RULES
from checks.steps.lint.tags import inferred, meant

ORIGINAL_PLACEHOLDER = "(#<original PR>)"

_REVERT = re.compile(r'(Revert|Reapply) ["“].+["”]')
_GAP = re.compile(r"(?:\s|[:：](?!:)|[-–—]+(?=\s|$))*+")
_TAG = re.compile(_GAP.pattern + r"([\[【［]+)([^\[\]【】［］]*\w[^\[\]【】［］]*)([\]】］]+)")
_CONVENTIONAL = re.compile(r"(\w+)\s*(\([^()]*\))?\s*(!?)\s*[:：]\s*(.*)")
_CITATION = re.compile(r"[#＃]\d+")
_ORIGINAL = re.compile(
    r"(?:cherry.?pick(?:ed)?|backport|devPR|\bcp)\W{0,3}(?:of|from)?\W{0,3}(?:PR)?\W{0,3}(\d{1,9})(?!\w|\.\d)", re.I
)


@dataclass(frozen=True)
class TitleReview:
    observations: list[Observation] = field(default_factory=list)
    suggestion: str | None = None
    tagged: bool | None = None  # None where the policy asks for no tag
    cherry_picked: bool | None = None  # None unless the target is a release branch


def review_title(
    pr: PullRequest, policy: TitlePolicy, areas: Sequence[str] = (), paths: Sequence[str] = ()
) -> TitleReview:
    """`areas` are the impact tags of the changed `paths`."""
    if policy.style == "none":
        return TitleReview()
    if pr.title is None:
        return TitleReview([Observation("title-absent")])
    title = re.sub(r"[^\S ]+", " ", re.sub("[\u200b\ufeff]", "", pr.title)).strip()
    if _REVERT.match(title):
        return TitleReview(tagged=True)
    stand_in = f"Update {paths[0].rpartition('/')[2].strip()}" if paths else "Describe the change"
    if policy.style == "conventional":
        return _conventional(title, policy, areas, stand_in)
    return _tagged(title, pr, policy, areas, stand_in)


def title_from_commits(commits: Sequence[Commit], policy: TitlePolicy) -> str | None:
    """The first subject that passes the rules, or else the first: later commits tend to be `wip` and fix-ups."""
    subjects = [commit.subject for commit in commits if not re.match(r"(fixup|squash|amend)! ", commit.subject)]
    passing = (
        subject
        for subject in subjects
        if all(RULES[seen.rule].level != "error" for seen in review_title(PullRequest(subject), policy).observations)
    )
    return next(passing, subjects[0] if subjects else None)


def cited_originals(pr: PullRequest, policy: TitlePolicy) -> list[int]:
    """The pull requests that a title for a release branch says it is a cherry-pick of."""
    if not _to_release(pr, policy) or _REVERT.match((pr.title or "").strip()):
        return []
    return list(dict.fromkeys(int(citation[1:]) for citation in _CITATION.findall(pr.title or "")))


def _to_release(pr: PullRequest, policy: TitlePolicy) -> bool:
    return pr.target is not None and pr.target in PathSet("/" + branch for branch in policy.release_branches)


def _says_something(subject: str) -> bool:
    return bool(re.search(r"\w", _CITATION.sub("", subject)))


def _tagged(title: str, pr: PullRequest, policy: TitlePolicy, areas: Sequence[str], stand_in: str) -> TitleReview:
    seen, tags, at = [], [], 0
    while match := _TAG.match(title, at):
        written, at = "".join(match.groups()), match.end()
        tags.append(meant(match[2], policy) or match[2].strip())
        if meant(match[2], policy) and written != f"[{tags[-1]}]":
            seen.append(Observation("title-spelling", {"written": written, "tag": f"[{tags[-1]}]"}))
    subject = _GAP.sub("", title[at:], count=1)
    tagged = bool(tags)
    if not tags:
        seen.append(Observation("title-tag", {"example": f"[{inferred(title, areas, policy)[0]}]"}))
        subject = _capitalised(subject)
    elif not _says_something(subject):
        seen.append(Observation("title-subject"))
    if not _says_something(subject):
        subject = f"{stand_in} {subject}".strip()
    if not set(tags) & set(policy.listed):
        listed = inferred(title, areas, policy)
        if tags:
            listed = listed[:1]
            seen.append(Observation("title-unlisted", {"written": _joined(tags), "tag": _joined(listed)}))
        tags = listed + tags

    cherry_pick = policy.cherry_pick_tag
    cherry_picked = None
    if _to_release(pr, policy):
        facts = {"target": pr.target, "tag": f"[{cherry_pick}]"}
        leads, cites = title.startswith(f"[{cherry_pick}]"), bool(_CITATION.search(subject))
        if not leads:
            seen.append(Observation("title-cherry-pick", facts, "tag"))
        if not cites:
            seen.append(Observation("title-cherry-pick", facts, "citation"))
            original = _ORIGINAL.search(f"{title}\n{pr.body or ''}")
            citation = f"(#{original[1]})" if original else ORIGINAL_PLACEHOLDER
            subject = f"{subject.removesuffix(ORIGINAL_PLACEHOLDER).rstrip()} {citation}"
        tags.append(cherry_pick)
        cherry_picked = leads and cites

    ordered = sorted(dict.fromkeys(tags), key=lambda tag: tag != cherry_pick) if seen else list(dict.fromkeys(tags))
    suggestion = f"{_joined(ordered)} {subject}"
    if not seen and suggestion != title:
        seen.append(Observation("title-format"))
    return TitleReview(seen, suggestion if suggestion != title else None, tagged, cherry_picked)


def _conventional(title: str, policy: TitlePolicy, areas: Sequence[str], stand_in: str) -> TitleReview:
    seen = []
    match, bracketed = _CONVENTIONAL.fullmatch(title), _TAG.match(title)
    if match and (kind := meant(match[1], policy)) in policy.listed:
        scope, bang, subject = match[2] if (match[2] or "").strip("() ") else "", match[3], match[4]
        if match[1] != kind:
            seen.append(Observation("title-spelling", {"written": match[1], "tag": kind}))
        if not _says_something(subject):
            seen.append(Observation("title-subject"))
        elif title != f"{match[1]}{scope}{bang}: {subject}":
            seen.append(Observation("title-tag", {"example": f"{kind}{scope}{bang}: "}, "conventional"))
    else:
        scope, bang, subject, kind = "", "", title, inferred(title, areas, policy)[0]
        if bracketed and (named := meant(bracketed[2], policy)) in policy.listed:
            kind, subject = named, title[bracketed.end() :].lstrip(" :")
        seen.append(Observation("title-tag", {"example": f"{kind}: "}, "conventional"))
    if not _says_something(subject):
        subject = f"{stand_in} {subject}".strip()
    tagged = all(observation.rule != "title-tag" for observation in seen)
    return TitleReview(seen, f"{kind}{scope}{bang}: {subject}" if seen else None, tagged)


def _joined(tags: Sequence[str]) -> str:
    return "".join(f"[{tag}]" for tag in tags)


def _capitalised(subject: str) -> str:
    """Only an ordinary opening verb: any other first word may be an identifier, whose case matters."""
    verb = re.match(r"(fix|add|support|update|remove|delete|use|make|change|optimi[sz]e|refactor|improve) ", subject)
    return subject[0].upper() + subject[1:] if verb else subject

"""Whether a change says that it is a fix, and whether its tests bear that out."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from checks.core.change import Commit
from checks.core.observation import Observation
from checks.core.report import Evidence, Proof, Undoing
from checks.runner.pytest_result import TestFailure

_TAGS = re.compile(r"(?:\s*[\[【][^\]】]*[\]】])*")
_FIX_TAG = re.compile(r"[\[【]\s*(?:(?:bug|hot)[ _-]?)?(?:fix|bug)\s*[\]】]", re.IGNORECASE)
_NO_CODE_TAG = re.compile(r"[\[【]\s*(?:docs?|ci|tests?)\s*[\]】]", re.IGNORECASE)
_FIX_SUBJECT = re.compile(r"[\s:]*(?:(?:bug|hot)?fix(?:e[sd])?\b(?![-.]\w)|修复)", re.IGNORECASE)
_TRAILER = re.compile(r"^No-Tests?:[ \t]*(\S.*(?:\n[ \t]+\S.*)*)", re.IGNORECASE | re.MULTILINE)
_ASSERTION = re.compile(r"assert\b|AssertionError|Failed\b")
_ABSENCE = re.compile(r"ImportError|ModuleNotFoundError|AttributeError: module |TypeError: .*unexpected keyword")
_MISSING_NAME = re.compile(
    r"AttributeError: (?!'NoneType').* (?:has no|does not have the) attribute '?(\w+)"
    r"|NameError: name '(\w+)'"
    r"|TypeError: (?:\S+\.)?(\w+)\(\) takes .* given"
)


@dataclass(frozen=True)
class Claim:
    """A fix, as the finding needs to show it."""

    places: Sequence[tuple[str, int | None]]
    nearest: str | None  # the test file in which a test would belong
    command: str | None
    excuse: str | None


def is_fix(title: str | None) -> bool:
    tags = match[0] if (match := _TAGS.match(title or "")) else ""
    by_words = _FIX_SUBJECT.match(title or "", len(tags)) and not _NO_CODE_TAG.search(tags)
    return bool(_FIX_TAG.search(tags) or by_words)


def trailer_reason(commits: Sequence[Commit]) -> str | None:
    return next((" ".join(match[1].split()) for commit in commits if (match := _TRAILER.search(commit.body))), None)


def evidence_of(failure: TestFailure, new_names: Collection[str] = ()) -> Evidence:
    """A test that misses one of `new_names`, or calls it with new arguments, shows only that the name is new."""
    uses_new_name = not set(new_names).isdisjoint(_names_missed(failure.message))
    if failure.is_collection_error or uses_new_name or _ABSENCE.match(failure.message):
        return "absence"
    return "assertion" if _ASSERTION.match(failure.message) else "exception"


def _names_missed(message: str) -> list[str]:
    match = _MISSING_NAME.match(message)
    return [name for name in match.groups() if name] if match else []


def review_proof(proof: Sequence[Proof], undoing: Undoing | None, claim: Claim) -> Iterator[Observation]:
    noticing = [each for each in proof if each.evidence]
    if noticing and all(each.evidence == "absence" for each in noticing):
        path, line = claim.places[0]
        yield Observation("proof-weak", {"error": noticing[0].message}, path=path, line=line, may_block=False)
    if noticing or undoing is None:
        return
    # A failing test may be the proof, unfinished. One that the fix itself broke cannot be, so the others can be judged.
    failing = {(each.base, each.head) for each in proof if each.head != "passed"}
    if failing and not (failing == {("passed", "failed")} and undoing.tests):
        return
    if undoing.obstacle:
        yield Observation("proof-unknown", {"cause": undoing.obstacle}, may_block=False)
        return
    facts = {"count": undoing.tests, "file": claim.nearest, "reason": claim.excuse}
    case = ("covered" if undoing.covered and undoing.tests else "uncovered") + ("-excused" if claim.excuse else "")
    fix = "proof-unnoticed.fix-near" if claim.nearest else None
    for path, line in claim.places:
        yield Observation("proof-unnoticed", facts, case, path, line, claim.command, not claim.excuse, fix)

"""What the bot has to know of its own past on a pull request. It is stored in the marker of the review comment."""

import re
from collections.abc import Callable, Sequence

from pydantic import Field

from checks.core.hashing import short_hash
from checks.core.report import Assist, Finding, JsonModel
from checks.core.rule import Rule, RuleCatalog

_MOST_FINDINGS = 25
_MOST_CHARACTERS = 140


class Remembered(JsonModel):
    rule: str
    path: str | None
    message: str


class Assisted(JsonModel):
    assist: Assist
    findings: list[Finding]


class BotState(JsonModel):
    head: str = ""
    since: int = 0
    """The newest comment when `head` was first seen. Only a later one can have been about this commit."""
    handled: int = 0
    """The newest comment whose commands have been carried out."""
    open: dict[str, Remembered] = Field(default_factory=dict)
    resolved: dict[str, Remembered] = Field(default_factory=dict)
    labels: list[str] = Field(default_factory=list)
    """Those that we added, and so may remove."""
    assisted: Assisted | None = None
    """What the model said of `head`."""

    def at(self, head: str, newest_comment: int) -> "BotState":
        if head == self.head:
            return self
        return self.model_copy(update={"head": head, "since": newest_comment, "resolved": {}, "assisted": None})

    def after(self, findings: Sequence[Finding], rules: RuleCatalog, was_checked: Callable[[Rule], bool]) -> "BotState":
        """The findings of a rule that was not checked this time stay open."""
        now = {
            _key(finding, rules.of_stored_finding(finding.rule)): _remembered(finding)
            for finding in findings
            if finding.level != "note"
        }
        gone = {key: old for key, old in (self.resolved | self.open).items() if key not in now}
        unchecked = {
            key: old
            for key, old in gone.items()
            if key in self.open and not was_checked(rules.of_stored_finding(old.rule))
        }
        resolved = {key: old for key, old in gone.items() if key not in unchecked}
        return self.model_copy(update={"open": _first(now | unchecked), "resolved": _first(resolved)})


def _key(finding: Finding, rule: Rule) -> str:
    """Lines move and figures change while a finding stays the same one. So does the error of a failing test."""
    gist = finding.message if rule.identified_by == "message" else ""
    named = re.search(r"`[^`]+`", finding.message) if rule.identified_by == "first-code-span" else None
    return short_hash(finding.rule, finding.path, named[0] if named else gist)


def _remembered(finding: Finding) -> Remembered:
    path, message = (
        text if not text or len(text) <= _MOST_CHARACTERS else text[:_MOST_CHARACTERS] + "…"
        for text in (finding.path, finding.message)
    )
    return Remembered(rule=finding.rule, path=path, message=message or "")


def _first(findings: dict[str, Remembered]) -> dict[str, Remembered]:
    return dict(list(findings.items())[:_MOST_FINDINGS])

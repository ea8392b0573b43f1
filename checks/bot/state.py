"""What the bot remembers about a pull request from one event to the next.

The state is stored as JSON inside the bot's review comment (see `comments.py`). Every later release has to read what
an earlier one wrote, so the JSON keys and the results of `finding_key` must not change.
"""

import re
from collections.abc import Callable, Sequence
from itertools import islice

from pydantic import Field

from checks.core.hashing import short_hash
from checks.core.report import Assist, Finding, JsonModel
from checks.core.rule import Rule, RuleCatalog

# The state shares the size limit of a comment with the review itself.
_MAX_STORED_FINDINGS = 25
_MAX_STORED_CHARACTERS = 140
# Matches `tests/test_cart.py::test_total`, including its backticks.
_CODE_SPAN = re.compile(r"`[^`]+`")


class StoredFinding(JsonModel):
    """Enough of a finding to list it as resolved later."""

    rule: str
    path: str | None
    message: str

    @classmethod
    def of(cls, finding: Finding) -> "StoredFinding":
        path = _shorten(finding.path) if finding.path else finding.path
        return cls(rule=finding.rule, path=path, message=_shorten(finding.message))


class StoredModelReview(JsonModel):
    """What the language model of the `assist` step said about a commit."""

    assist: Assist
    findings: list[Finding]


class BotState(JsonModel):
    head: str = ""
    """The pull request's head commit when the bot last looked."""
    last_comment_before_head: int = Field(default=0, alias="since")
    """The ID of the newest comment when the bot first saw `head`. Only later comments are surely about `head`."""
    last_handled_comment: int = Field(default=0, alias="handled")
    """The ID of the newest comment whose commands the bot has carried out."""
    open_findings: dict[str, StoredFinding] = Field(default_factory=dict, alias="open")
    """The errors and warnings that the author has not resolved yet, by `finding_key`."""
    resolved_findings: dict[str, StoredFinding] = Field(default_factory=dict, alias="resolved")
    """The errors and warnings that went away with `head` or since then, by `finding_key`."""
    added_labels: list[str] = Field(default_factory=list, alias="labels")
    """The labels that the bot added. It never removes any others."""
    model_review: StoredModelReview | None = Field(default=None, alias="assisted")
    """The language model's review of `head`, which is kept so that the model is asked only once for each commit."""

    def with_head(self, head: str, newest_comment_id: int) -> "BotState":
        """Return the state for the current head. After a push, what applied only to the previous head is dropped."""
        if head == self.head:
            return self
        return self.model_copy(
            update={
                "head": head,
                "last_comment_before_head": newest_comment_id,
                "resolved_findings": {},
                "model_review": None,
            }
        )

    def with_findings(
        self, findings: Sequence[Finding], rules: RuleCatalog, was_checked: Callable[[Rule], bool]
    ) -> "BotState":
        """Return the state after a new report, in which the earlier findings that are gone count as resolved.

        There are two exceptions, so that the bot never claims a fix that did not happen:

        - If `was_checked` is false for a rule, as it is while the tests are running, its findings stay open.
        - If a rule has a new finding in the same file, that may be the earlier finding with a different message, as
          after an upgrade or a change of language. The new finding then simply replaces the earlier one.
        """
        earlier = self.resolved_findings | self.open_findings
        current = {}
        for finding in findings:
            if finding.level != "note":
                current[finding_key(finding, rules.of_stored_finding(finding.rule))] = StoredFinding.of(finding)
        has_new_finding = {(finding.rule, finding.path) for key, finding in current.items() if key not in earlier}

        still_open = dict(current)
        resolved = {}
        for key, stored in earlier.items():
            if key in current or (stored.rule, stored.path) in has_new_finding:
                continue
            if key in self.open_findings and not was_checked(rules.of_stored_finding(stored.rule)):
                still_open[key] = stored
            else:
                resolved[key] = stored
        return self.model_copy(update={"open_findings": _limit(still_open), "resolved_findings": _limit(resolved)})


def finding_key(finding: Finding, rule: Rule) -> str:
    """Return a hash that recognises a finding from one push to the next.

    The hash leaves out the line number, because lines move. For most rules it also leaves out the message, because
    the figures or the error in a message can change while the problem stays the same.
    """
    identifying_text = ""
    if rule.identified_by == "message":
        identifying_text = finding.message
    elif rule.identified_by == "first-code-span":
        code_span = _CODE_SPAN.search(finding.message)
        identifying_text = code_span.group() if code_span else ""
    return short_hash(finding.rule, finding.path, identifying_text)


def _shorten(text: str) -> str:
    if len(text) <= _MAX_STORED_CHARACTERS:
        return text
    return text[:_MAX_STORED_CHARACTERS] + "…"


def _limit(findings: dict[str, StoredFinding]) -> dict[str, StoredFinding]:
    return dict(islice(findings.items(), _MAX_STORED_FINDINGS))

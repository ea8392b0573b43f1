"""What rules observe, and how much each observation matters unless the policy says otherwise."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

Level = Literal["error", "warning", "note"]

RULES: Mapping[str, Level] = {
    "title-tag": "error",
    "title-subject": "error",
    "title-cherry-pick": "error",
    "title-original": "error",
    "title-spelling": "warning",
    "title-unlisted": "warning",
    "title-format": "note",
    "title-absent": "note",
    "description-missing": "error",
    "description-empty": "error",
    "description-accuracy": "warning",
    "description-symbol": "warning",
    "description-absent": "note",
    "checklist-untrue": "warning",
    "tests-failed": "error",
    "tests-flaky": "error",
    "tests-collection": "error",
    "tests-timeout": "error",
    "tests-crash": "error",
    "tests-none": "error",
    "tests-foreign": "error",
    "tests-missing": "warning",
    "tests-stale-build": "warning",
    "tests-skipped": "warning",
    "tests-hardware": "warning",
    "tests-tolerated": "warning",
    "tests-unassigned": "warning",
    "tests-fallback": "note",
    "tests-untraced": "note",
    "coverage-threshold": "error",
    "coverage-ambiguous": "warning",
    "coverage-stale": "warning",
    "coverage-missed": "note",
    "coverage-unmeasured": "note",
    "proof-unnoticed": "warning",
    "proof-unknown": "warning",
    "proof-weak": "note",
    "mutant-survived": "warning",
    "code-undefined": "error",
    "code-lint": "warning",
    "code-type": "warning",
    "code-fallback": "warning",
    "code-test-weakened": "warning",
    "code-api": "warning",
    "code-missing": "warning",
    "code-pending": "note",
    "code-unanalysed": "note",
    "code-silenced": "note",
    "assist-suspect": "note",
    "assist-unavailable": "note",
    "approval-required": "error",
    "approval-guarded": "error",
    "agreement-unsigned": "error",
    "agreement-signoff": "error",
    "run-policy": "warning",
    "run-no-sandbox": "note",
    "run-stopped": "error",
}
# A finding of one of these rules says that something was not checked, so the verdict cannot be `pass`.
INCOMPLETE_RULES = ("tests-stale-build", "code-missing", "code-pending")


@dataclass(frozen=True)
class Observation:
    """A finding before it has a level and a language. `case` picks its sentence and `facts` fill that in."""

    rule: str
    facts: Mapping[str, object] = field(default_factory=dict)
    case: str = "message"
    path: str | None = None
    line: int | None = None
    detail: str | None = None  # evidence of several lines, such as a traceback
    may_block: bool = True
    fix: str | None = None  # the key of a sentence other than the rule's own
    message: str | None = None  # where another run has already put it into words

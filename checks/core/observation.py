"""What a step reports before the policy and the report's language are applied."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Observation:
    """A problem that a step found. `make_findings` turns it into a `Finding`, which has a level and a message.

    The message is the sentence with the key `RULE.CASE`, and the advice is the sentence with the key `RULE.fix`.
    """

    rule: str
    """The ID of a `Rule`."""
    facts: Mapping[str, object] = field(default_factory=dict)
    """The values of the `$name` fields in the message and the advice."""
    case: str = "message"
    """Selects the sentence, for a rule that has several."""
    path: str | None = None
    line: int | None = None
    detail: str | None = None
    """Evidence that takes several lines, such as a traceback."""
    may_block: bool = True
    """If false, the finding is at most a warning, because the evidence is too weak to fail the run."""
    fix: str | None = None
    """The key of the advice, if it is not `RULE.fix`."""
    message: str | None = None
    """The finished message of a finding that was copied from a CI job's report."""

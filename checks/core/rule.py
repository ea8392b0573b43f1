"""The record that describes one rule. Each step lists its rules in its own `rules.py`."""

from collections.abc import Iterable, Iterator
from dataclasses import KW_ONLY, dataclass
from typing import Literal

Level = Literal["error", "warning", "note"]


@dataclass(frozen=True)
class Rule:
    """A kind of finding, with everything that the verdict, the renderers and the bot need to know about it.

    Most rules need only an ID and a level. Code outside a rule's step reads these fields and never compares IDs.
    """

    id: str
    level: Level
    """The default level. The policy's `levels` table can change it. Only an error fails the run."""
    _: KW_ONLY

    # How the rule affects the verdict.
    can_block: bool = True
    """If false, a finding is at most a warning, whatever level the policy sets."""
    blocks_without_policy: bool = True
    """If false, a finding is at most a warning in a repository that has no policy file."""
    downgraded_by: str | None = None
    """The ID of another rule. While that rule has a finding, a finding of this rule is at most a warning."""
    is_test_result: bool = False
    """Test results are listed first, and they are the only findings that can fail a commit that is already merged."""
    makes_incomplete: bool = False
    """A finding says that something was not checked, so the verdict is `incomplete` instead of `pass`."""
    is_pending: bool = False
    """A finding says that a CI job has not reported yet, so the required check stays pending."""
    can_be_ignored: bool = False
    """A `# checks: ignore[ID] reason` comment replaces a finding on that line with a `code-silenced` note."""

    # How the bot treats the rule.
    copied_from_ci_job: bool = False
    """Only a job that runs the pull request's code can find this, so the bot copies it from that job's report."""
    needs_ci_results: bool = False
    """While CI is still running, the absence of a finding does not mean that the author has resolved it."""
    identified_by: Literal["path", "message", "first-code-span"] = "path"
    """What tells two findings in one file apart from push to push. It is part of the bot's stored state."""
    shown_inline_with: str | None = None
    """The ID of another rule. While that rule has a finding, this rule's notes also become inline review comments."""

    # How a finding is displayed.
    detail_kind: Literal["output", "command", "diff"] = "output"
    """What a finding's `detail` holds."""
    shown_in_terminal: bool = False
    """The terminal shows the end of a finding's `detail`, because the message alone does not say what to fix."""
    remedy: Literal["suggested-title", "suggested-description", "rerun-command"] | None = None
    """The part of the report that helps the author to resolve a finding."""
    repeats_coverage_table: bool = False
    """The coverage table gives the same information, so notes of this rule are left out of the list of findings."""
    coloured_in_diff: bool = False
    """The HTML report shows a finding by colouring its lines, so it does not print the message there."""


class RuleCatalog:
    """A set of rules, by ID."""

    def __init__(self, rules: Iterable[Rule]) -> None:
        self._rules: dict[str, Rule] = {}
        for rule in rules:
            if rule.id in self._rules:
                raise ValueError(f"The rule `{rule.id}` is defined twice.")
            self._rules[rule.id] = rule

    def __iter__(self) -> Iterator[Rule]:
        return iter(self._rules.values())

    def __contains__(self, rule_id: str) -> bool:
        return rule_id in self._rules

    def __getitem__(self, rule_id: str) -> Rule:
        if rule_id not in self._rules:
            raise KeyError(f"There is no rule `{rule_id}`. Add it to its step's rules.py.")
        return self._rules[rule_id]

    def of_stored_finding(self, rule_id: str) -> Rule:
        """Return the rule of a saved finding. Another version of `checks` may have saved it under an unknown ID."""
        return self._rules.get(rule_id) or Rule(rule_id, "note")

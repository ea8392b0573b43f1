"""The data of the `compare` step."""

from dataclasses import dataclass

from checks.core.report import BehaviourDifference, InputSearch, SuggestedTests

MAX_DIFFERENCES = 3


@dataclass(frozen=True)
class CompareResults:
    search: InputSearch | None
    """None if only mutants were compared with the head."""
    differences: list[BehaviourDifference]
    suggested_tests: SuggestedTests | None

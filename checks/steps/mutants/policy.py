"""The policy's `[mutants]` table."""

from pydantic import Field

from checks.core.policy_types import PolicyKeys, PolicyTable, Seconds


class MutantsPolicy(PolicyTable):
    seconds: Seconds = 60  # the time for all mutants together


class MutantsKeys(PolicyKeys):
    mutants: MutantsPolicy = Field(default_factory=MutantsPolicy)

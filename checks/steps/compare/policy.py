"""The policy's `[compare]` table."""

from typing import Literal

from pydantic import Field

from checks.core.policy_types import PolicyKeys, PolicyTable, Seconds


class ComparePolicy(PolicyTable):
    when: Literal["needed", "always"] = "needed"
    """`needed` means for a fix that no test notices, and for a refactoring."""
    seconds: Seconds = 30
    """The time for the whole search. Verifying what it found comes on top."""


class CompareKeys(PolicyKeys):
    compare: ComparePolicy = Field(default_factory=ComparePolicy)

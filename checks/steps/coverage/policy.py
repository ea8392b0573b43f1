"""The policy's `[coverage]` table."""

from typing import Annotated

from pydantic import AfterValidator, Field

from checks.core.policy import CoverageScope
from checks.core.policy_types import Number, PolicyKeys


def _reject_fraction(percent: float) -> float:
    """Refuse a threshold such as 0.8, which was surely meant as 80 % and would let almost any change pass."""
    if 0 < percent < 1:
        raise ValueError(f"it is a percentage, so write {percent * 100:g} for {percent * 100:g} %")
    return percent


class CoveragePolicy(CoverageScope):
    threshold: Annotated[Number, Field(ge=0, le=100), AfterValidator(_reject_fraction)] | None = None
    """The lowest patch coverage that passes, in percent."""


class CoverageKeys(PolicyKeys):
    coverage: CoveragePolicy = Field(default_factory=CoveragePolicy)

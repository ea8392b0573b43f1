"""The policy's `[coverage]` table."""

from typing import Annotated

from pydantic import AfterValidator, Field

from checks.core.policy import CoverageScope
from checks.core.policy_types import Name, Number, Patterns, PolicyKeys, PolicyTable


def _reject_fraction(percent: float) -> float:
    """Refuse a threshold such as 0.8, which was surely meant as 80 % and would let almost any change pass."""
    if 0 < percent < 1:
        raise ValueError(f"it is a percentage, so write {percent * 100:g} for {percent * 100:g} %")
    return percent


Threshold = Annotated[Number, Field(ge=0, le=100), AfterValidator(_reject_fraction)]


class Component(PolicyTable):
    """A `[coverage.components.NAME]` table, which gives a part of the project thresholds of its own."""

    paths: Annotated[Patterns, Field(min_length=1)]
    threshold: Threshold | None = None
    """The lowest coverage of the component's changed statements that passes."""
    project_threshold: Threshold | None = None
    """The lowest coverage of all its statements that passes."""


class CoveragePolicy(CoverageScope):
    threshold: Threshold | None = None
    """The lowest patch coverage that passes, in percent."""
    max_drop: Annotated[Number, Field(ge=0, le=100)] | None = None
    """The most percentage points by which project coverage may fall."""
    partials_as_hits: bool = False
    components: dict[Name, Component] = Field(default={})

    @property
    def needs_whole_project(self) -> bool:
        has_project_threshold = any(item.project_threshold is not None for item in self.components.values())
        return self.project or self.max_drop is not None or has_project_threshold


class CoverageKeys(PolicyKeys):
    coverage: CoveragePolicy = Field(default_factory=CoveragePolicy)

"""The policy's `[[requirements]]` and `[allow]` tables."""

from typing import Annotated

from pydantic import Field

from checks.core.policy_types import Patterns, PolicyKeys, PolicyTable, Regex


class Requirement(PolicyTable):
    """If one of `paths` changed, one of `changed` must change too."""

    paths: Annotated[Patterns, Field(min_length=1)]
    changed: Annotated[Patterns, Field(min_length=1)]
    message: str | None = None
    """Advice for the author, in place of the built-in advice."""
    unless: Regex | None = None
    """The requirement is waived if this is found in the title, the description or a commit message."""


class AllowedContent(PolicyTable):
    """The files that may hold what otherwise blocks, such as test data."""

    conflict_markers: Patterns = ()
    private_keys: Patterns = ()


class RequirementsKeys(PolicyKeys):
    requirements: tuple[Requirement, ...] = ()
    allow: AllowedContent = Field(default_factory=AllowedContent)

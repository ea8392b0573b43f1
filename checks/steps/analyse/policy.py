"""The policy's `[analyse]` table."""

from typing import Annotated

from pydantic import AfterValidator, Field

from checks.core.policy_types import Command, Name, PolicyKeys, PolicyTable


def _require_program(words: tuple[str, ...]) -> tuple[str, ...]:
    if not words:
        raise ValueError("it must be a command")
    return words


class AnalysePolicy(PolicyTable):
    ruff: bool = True
    types: bool = True
    tools: dict[Name, Annotated[Command, AfterValidator(_require_program)]] = Field(default={})


class AnalyseKeys(PolicyKeys):
    analyse: AnalysePolicy = Field(default_factory=AnalysePolicy)

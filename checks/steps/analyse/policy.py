"""The policy's `[analyse]` table."""

from typing import Annotated

from pydantic import AfterValidator, Field

from checks.core.policy_types import Command, Name, PolicyKeys, PolicyTable


def _require_program(arguments: tuple[str, ...]) -> tuple[str, ...]:
    if not arguments:
        raise ValueError("it must be a command")
    return arguments


class AnalysePolicy(PolicyTable):
    ruff: bool = True
    types: bool = True  # whether to run ty, the type checker
    # The commands of further tools that write SARIF, by the name that their findings show.
    tools: dict[Name, Annotated[Command, AfterValidator(_require_program)]] = Field(default={})


class AnalyseKeys(PolicyKeys):
    analyse: AnalysePolicy = Field(default_factory=AnalysePolicy)

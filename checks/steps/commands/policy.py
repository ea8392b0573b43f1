"""The policy's `[commands.NAME]` tables."""

from typing import Annotated

from pydantic import Field

from checks.core.policy import ShellCommand
from checks.core.policy_types import Name, PolicyKeys, RelativeGlobs, expand_string


class CommandPolicy(ShellCommand):
    junit: RelativeGlobs = ()
    """The JUnit XML files that the command writes. `coverage` and `sarif` name its other result files."""
    coverage: RelativeGlobs = ()
    sarif: RelativeGlobs = ()
    flag: Name | None = None
    """The label under which the command's coverage is shown. It defaults to the command's name."""


class CommandsKeys(PolicyKeys):
    commands: dict[Name, Annotated[CommandPolicy, expand_string(lambda script: {"run": script})]] = Field(default={})

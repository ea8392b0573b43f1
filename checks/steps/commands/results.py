"""The data of the `commands` step. The coverage step reads the coverage reports from it."""

from dataclasses import dataclass, field

from checks.core.report import CommandResult


@dataclass(frozen=True)
class WrittenCoverage:
    """A coverage report that a command wrote in its copy of the working tree, which is gone by now."""

    path: str
    flag: str
    content: bytes


@dataclass
class CommandResults:
    commands: list[CommandResult] = field(default_factory=list)
    coverage_reports: list[WrittenCoverage] = field(default_factory=list)

    @property
    def is_complete(self) -> bool:
        return all(command.status in ("passed", "failed") for command in self.commands)

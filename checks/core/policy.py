"""The policy keys that several steps share. docs/policy.md explains each key.

A key that only one step reads is defined in that step's `policy.py`.
"""

from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from checks.core.messages import Lang
from checks.core.policy_types import (
    ONE_OR_MANY,
    Command,
    Folder,
    Folders,
    Name,
    Patterns,
    PolicyTable,
    RelativeGlobs,
    Script,
    Seconds,
    Tag,
    Texts,
    expand_string,
    must_match,
)
from checks.core.rule import Level, Rule
from checks.core.shard import MAX_SHARDS

POLICY_FILE = "checks.toml"


def _to_environment_value(value: object) -> object:
    """Let users write a number or a boolean as the value of an environment variable."""
    if isinstance(value, bool | int | float):
        return str(value).lower()
    return value


def _validate_disposable(value: object) -> object:
    if not isinstance(value, bool) and value != "ci":
        raise ValueError('it must be true, false or "ci"')
    return value


HardwareLabel = Annotated[Name, AfterValidator(str.lower)]
EnvironmentName = Annotated[str, must_match(r"[^=\x00]+", "the name of a variable, without `=`")]
EnvironmentValue = Annotated[str, BeforeValidator(_to_environment_value)]


class Hardware(PolicyTable):
    """The `hardware` key of a suite, which asks for accelerators of the kind that a `Device` defines."""

    label: HardwareLabel
    cards: Annotated[int, Field(ge=1)] = 1
    """The number of devices that the suite needs."""
    required: bool = False
    """If false, the suite runs on the CPU where the hardware is absent."""


class Device(PolicyTable):
    """A `[hardware.LABEL]` table, which says how to find one kind of accelerator on this machine and in CI."""

    probe: Command = ()
    """A command that prints one line for each device on this machine."""
    verify: Command = ()
    """A command that succeeds only if the project's Python can use those devices."""
    flag: Name | None = None
    """The label under which the coverage of suites on this hardware is shown."""
    runners: Texts = ()
    """The `runs-on` labels of the CI runners that have this hardware."""
    install: str | None = None
    """The shell command that installs the project on those runners."""


HardwareRequest = Annotated[Hardware, expand_string(lambda label: {"label": label})] | None


class Build(PolicyTable):
    """The key `build`, which compiles or installs the project."""

    run: Script
    timeout: Seconds = 1800
    outputs: RelativeGlobs = ()
    """What the command writes. If this is given, CI builds once and passes these files to the jobs of the suites."""


class ShellCommand(PolicyTable):
    """The keys that a command and a measurement share."""

    run: Script
    paths: Patterns = ()
    """If there are any, the command runs only if one of them changed."""
    env: dict[EnvironmentName, EnvironmentValue] = Field(default={})
    timeout: Seconds = 1800


def _without_repeats(values: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(values))


def _require_quotes(version: object) -> object:
    if isinstance(version, float):
        raise ValueError('it must be in quotes, as in "3.10", because the number 3.10 is the same as 3.1')
    return version


PythonVersion = Annotated[Name, BeforeValidator(_require_quotes)]
NO_EXPRESSION = must_match(r"(?s)(?!.*\$\{\{).*", "text without `${{`, which GitHub would evaluate")
WorkflowText = Annotated[str, Field(min_length=1), NO_EXPRESSION]


class Suite(PolicyTable):
    """A `[suites.NAME]` table, which describes one pytest command."""

    tests: Folders = ()
    paths: Patterns = ()
    hardware: HardwareRequest = None
    flag: Name | None = None
    """The label under which the suite's coverage is shown."""
    args: Command = ()
    env: dict[EnvironmentName, EnvironmentValue] = Field(default={})
    timeout: Seconds = 1800
    isolate: bool = False
    """Whether each test file runs in a process of its own."""

    # These apply only in CI.
    shards: Annotated[int, Field(strict=True, ge=1, le=MAX_SHARDS)] = 1
    pythons: Annotated[tuple[PythonVersion, ...], ONE_OR_MANY, AfterValidator(_without_repeats)] = ()
    systems: Annotated[tuple[Name, ...], ONE_OR_MANY, AfterValidator(_without_repeats)] = ()
    """The labels of GitHub's runners, such as `macos-latest`."""
    services: Annotated[tuple[Name, ...], ONE_OR_MANY] = ()

    @model_validator(mode="after")
    def _reject_systems_with_hardware(self) -> Self:
        if self.systems and self.hardware:
            raise ValueError("it cannot have both `systems` and `hardware`, since each chooses the runner")
        return self


class Service(PolicyTable):
    """A `[services.NAME]` table, which describes a container that runs beside a suite in CI. The keys are GitHub's."""

    image: WorkflowText
    env: dict[EnvironmentName, Annotated[EnvironmentValue, NO_EXPRESSION]] = Field(default={})
    ports: Annotated[tuple[WorkflowText, ...], ONE_OR_MANY] = ()
    options: WorkflowText | None = None


class CoverageScope(PolicyTable):
    """The keys of `[coverage]` that several steps read. The coverage step adds the table's other keys."""

    exclude: Patterns = ("/setup.py", "/noxfile.py")
    """These files do not count as the project's source code, in any step."""
    project: bool = False
    """Whether every run measures the whole project, and not only the change."""

    @property
    def needs_whole_project(self) -> bool:
        return self.project


class Policy(PolicyTable):
    """A repository's configuration, from `checks.toml` or from `[tool.checks]` in `pyproject.toml`.

    The field names are the keys that users write. docs/policy.md describes each of them.
    """

    preset: str | None = None
    root: Folder = "."
    sources: Folders = ()
    base: str | None = None
    advisory: bool | date = False
    lang: Lang = "en"
    templates: Folder = ".github/checks"
    docs: Patterns | None = None
    select: Literal["suites", "at-risk"] = "suites"
    """Whether suites run whole, or only those of their tests that the change can affect."""
    disposable: Annotated[bool | Literal["ci"], BeforeValidator(_validate_disposable)] = False
    """Whether nothing on the machine can be lost, so that mutants and base versions may run without a sandbox."""
    levels: dict[str, Literal[Level, "off"]] = Field(default={})
    impact: dict[Tag, Patterns] = Field(default={})
    """For each title tag, the paths whose change suggests that tag."""
    coverage: CoverageScope = Field(default_factory=CoverageScope)
    hardware: dict[HardwareLabel, Device] = Field(default={})
    build: Annotated[Build, expand_string(lambda script: {"run": script})] | None = None
    suites: dict[Name, Suite] = Field(default_factory=lambda: {"tests": Suite()})
    services: dict[Annotated[str, must_match(r"[A-Za-z][\w-]*", "a host name")], Service] = Field(default={})

    @model_validator(mode="after")
    def _require_known_services(self) -> Self:
        for name, suite in self.suites.items():
            for service in suite.services:
                if service not in self.services:
                    raise ValueError(f"the suite `{name}` needs the table `[services.{service}]`")
        return self

    def level_of(self, rule: Rule) -> Level | Literal["off"]:
        return self.levels.get(rule.id, rule.level)

    def device(self, label: str) -> Device:
        """Return the `[hardware.LABEL]` table, or an empty one if the policy has none."""
        return self.hardware.get(label) or Device()

    def runner_labels(self, hardware: Hardware) -> tuple[str, ...]:
        """Return the labels of the self-hosted runners that have this hardware, if the policy names any."""
        return tuple(label.replace("{cards}", str(hardware.cards)) for label in self.device(hardware.label).runners)

    def is_advisory(self, today: date) -> bool:
        """Return whether findings never block. A date makes the policy advisory up to and including that day."""
        if isinstance(self.advisory, date):
            return today <= self.advisory
        return self.advisory


@dataclass(frozen=True)
class FoundPolicy:
    """A policy with the file that it was read from. `file` is None if there is none, so the defaults apply."""

    policy: Policy
    file: Path | None

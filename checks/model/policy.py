"""A repository's rules, as `[tool.checks]` or `checks.toml` states them. docs/policy.md explains each key."""

import re
import shlex
from collections.abc import Callable
from datetime import date
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from checks.model.finding import RULES, Level
from checks.model.paths import PathSet
from checks.model.words import Lang


def _from_text(expand: Callable[[str], object]) -> BeforeValidator:
    """Lets a bare string stand for the longer form."""
    return BeforeValidator(lambda value: expand(value) if isinstance(value, str) else value)


def _like(pattern: str, wanted: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(f"it must be {wanted}")
        return text

    return AfterValidator(check)


def _slashes(path: str) -> str:
    return path.replace("\\", "/")


def _words(command: str) -> list[str]:
    return shlex.split(command.replace("\N{NO-BREAK SPACE}", " "))  # as pasted from a web page


def _program(words: tuple[str, ...]) -> tuple[str, ...]:
    if not words:
        raise ValueError("it must be a command")
    return words


def _pattern(pattern: str) -> str:
    PathSet([pattern])
    return pattern


def _regex(pattern: str) -> str:
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(f"it is not a regular expression: {error}") from None
    return pattern


def _login(name: str) -> str:
    if not re.fullmatch(r"@?[\w.-]+(\[bot\])?", name):
        raise ValueError("it must be one person's GitHub login; teams are not supported")
    return name.removeprefix("@")


def _variable(value: object) -> object:
    return str(value).lower() if isinstance(value, bool | int | float) else value


def _number(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("it must be a number")
    return value


def _disposable(value: object) -> object:
    if not isinstance(value, bool) and value != "ci":
        raise ValueError('it must be true, false or "ci"')
    return value


def _endpoint(url: str) -> str:
    if not re.fullmatch(r"https?://[^\s/@?#]+(/[^\s?#]*)?", url):
        raise ValueError(
            "it must be an http or https address with no password or query, such as http://127.0.0.1:8000/v1"
        )
    return url.rstrip("/").removesuffix("/chat/completions")


def _threshold(percent: float) -> float:
    if 0 < percent < 1:
        raise ValueError(f"it is a percentage, so write {percent * 100:g} for {percent * 100:g} %")
    return percent


_ONE_OR_MANY = _from_text(lambda text: [text])
Name = Annotated[str, _like(r"\w[\w.+-]*", "letters and digits, with any of . _ + - between them")]
Tag = Annotated[str, _like(r"(?!\s)[^\[\]【】\n]+(?<!\s)", "a tag without its brackets, or spaces around it")]
Heading = Annotated[str, _like(r"(?s)\W*\w.*", "text with a letter or a digit")]
Variable = Annotated[str, _like(r"[^=\x00]+", "the name of a variable, without `=`")]
Folder = Annotated[str, AfterValidator(_slashes)]
Regex = Annotated[str, AfterValidator(_regex)]
Texts = Annotated[tuple[str, ...], _ONE_OR_MANY]
Tags = Annotated[tuple[Tag, ...], _ONE_OR_MANY]
Folders = Annotated[tuple[Folder, ...], _ONE_OR_MANY]
Patterns = Annotated[tuple[Annotated[Folder, Field(min_length=1), AfterValidator(_pattern)], ...], _ONE_OR_MANY]
Command = Annotated[tuple[str, ...], _from_text(_words)]
Seconds = Annotated[float, BeforeValidator(_number), Field(gt=0, allow_inf_nan=False)]
Login = Annotated[str, AfterValidator(_login)]
Fact = Literal["cherry-pick", "title-tag", "formatted", "accuracy", "tests"]
_FACTS: dict[Fact, str] = {
    "cherry-pick": r"cherry.?pick",
    "title-tag": r"\btags?\b.*\btitle\b|\btitle\b.*\btags?\b",
    "formatted": r"pre-commit",
    "accuracy": r"\baccuracy\b|精度",
    "tests": r"\b(add|added|wrote|written|included?)\b.{0,40}\btests?\b|\btests?\b.{0,20}\badded\b|单元?测",
}


class Table(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", defer_build=True, alias_generator=lambda name: name.replace("_", "-")
    )


class TitlePolicy(Table):
    style: Literal["none", "tags", "conventional"] = "none"
    tags: Tags = ()
    extra_tags: Tags = ()
    aliases: dict[str, Tag] = {}
    keywords: dict[Tag, Regex] = {}
    default_tag: Tag | None = None
    release_branches: Patterns = ()
    cherry_pick_tag: Tag = "Cherry-Pick"

    @property
    def listed(self) -> tuple[str, ...]:
        return self.tags + self.extra_tags

    @model_validator(mode="after")
    def _has_tags(self) -> Self:
        if self.style != "none" and not self.listed:
            raise ValueError(f'the style "{self.style}" needs `tags`')
        return self


class Section(Table):
    name: Heading
    aliases: Texts = ()
    hint: str = ""
    role: Literal["text", "motivation", "changes", "accuracy", "checklist"] = "text"
    allow_na: bool = False
    required: bool = True


class DescriptionPolicy(Table):
    sections: Annotated[tuple[Annotated[Section, _from_text(lambda name: {"name": name})], ...], _ONE_OR_MANY] = ()
    checklist: Texts = ()
    accuracy_paths: Patterns = ()
    hints: Annotated[tuple[Regex, ...], _ONE_OR_MANY] = ()
    na: Texts = ("N/A", "NA", "Not applicable", "None", "No", "No need", "Not needed", "无", "不需要", "不涉及", "-")
    facts: Annotated[dict[Fact, Regex], AfterValidator(lambda own: _FACTS | own)] = _FACTS


class Hardware(Table):
    label: Annotated[Name, AfterValidator(str.lower)]
    cards: Annotated[int, Field(ge=1)] = 1
    required: bool = False


class Device(Table):
    """How to find one kind of hardware, here and in CI."""

    probe: Command = ()
    verify: Command = ()
    flag: Name | None = None
    runners: Texts = ()
    install: str | None = None


class Suite(Table):
    tests: Folders = ()
    paths: Patterns = ()
    hardware: Annotated[Hardware, _from_text(lambda label: {"label": label})] | None = None
    flag: Name | None = None
    args: Command = ()
    env: dict[Variable, Annotated[str, BeforeValidator(_variable)]] = {}
    timeout: Seconds = 1800


class CoveragePolicy(Table):
    threshold: Annotated[float, BeforeValidator(_number), Field(ge=0, le=100), AfterValidator(_threshold)] | None = None
    exclude: Patterns = ("/setup.py", "/noxfile.py")


class AnalysePolicy(Table):
    ruff: bool = True
    types: bool = True
    tools: dict[Name, Annotated[Command, AfterValidator(_program)]] = {}


class MutantsPolicy(Table):
    seconds: Seconds = 60


class AssistPolicy(Table):
    url: Annotated[str, AfterValidator(_endpoint)]
    model: Annotated[str, Field(min_length=1)]
    characters: Annotated[int, Field(ge=500)] = 24_000
    seconds: Seconds = 120


class Approval(Table):
    name: Heading
    reviewers: Annotated[tuple[Login, ...], _ONE_OR_MANY, Field(min_length=1)]
    paths: Patterns = ()
    added: Regex | None = None

    @model_validator(mode="after")
    def _has_trigger(self) -> Self:
        if not self.paths and not self.added:
            raise ValueError("it needs `paths`, `added` or both")
        return self


class Agreement(Table):
    signers: Folder | None = None
    dco: bool = False


class Bot(Table):
    guarded: Patterns = ()
    self_approval: bool = False
    labels: bool = True
    inline: bool = True


class Policy(Table):
    preset: str | None = None
    root: Folder = "."
    sources: Folders = ()
    base: str | None = None
    advisory: bool | date = False
    lang: Lang = "en"
    templates: Folder = ".github/checks"
    docs: Patterns | None = None
    select: Literal["suites", "at-risk"] = "suites"
    quarantine: Annotated[tuple[Annotated[str, Field(min_length=1)], ...], _ONE_OR_MANY] = ()
    tolerate_base_failures: bool = False
    disposable: Annotated[bool | Literal["ci"], BeforeValidator(_disposable)] = False
    levels: dict[str, Literal[Level, "off"]] = {}
    impact: dict[Tag, Patterns] = {}
    title: TitlePolicy = Field(default_factory=TitlePolicy)
    description: DescriptionPolicy = Field(default_factory=DescriptionPolicy)
    coverage: CoveragePolicy = Field(default_factory=CoveragePolicy)
    analyse: AnalysePolicy = Field(default_factory=AnalysePolicy)
    mutants: MutantsPolicy = Field(default_factory=MutantsPolicy)
    assist: AssistPolicy | None = None
    hardware: dict[Annotated[Name, AfterValidator(str.lower)], Device] = {}
    approvals: tuple[Approval, ...] = ()
    agreement: Agreement = Field(default_factory=Agreement)
    bot: Bot = Field(default_factory=Bot)
    suites: Annotated[dict[Name, Suite], Field(min_length=1)] = Field(default_factory=lambda: {"tests": Suite()})

    def level(self, rule: str) -> Level | Literal["off"]:
        return self.levels.get(rule, RULES[rule])

    def device(self, label: str) -> Device:
        return self.hardware.get(label) or Device()

    def is_advisory(self, today: date) -> bool:
        return today <= self.advisory if isinstance(self.advisory, date) else self.advisory

"""The result of a run. Its JSON form is public: keys may be added, but never renamed, removed or retyped."""

from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from checks.core.change import FileStatus, Hunk
from checks.core.messages import Lang, MessageCatalog
from checks.core.rule import Level

Verdict = Literal["pass", "fail", "incomplete"]
SuiteStatus = Literal["passed", "failed", "skipped", "error", "planned"]


def _encodable(value: object) -> object:
    """File names and arguments need not be Unicode, and JSON must be."""
    return value.encode(errors="replace").decode() if isinstance(value, str) else value


Text = Annotated[str, BeforeValidator(_encodable)]


class JsonModel(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True, serialize_by_alias=True)


class Finding(JsonModel):
    rule: str
    level: Level
    message: Text
    path: Text | None = None
    line: int | None = None
    fix: Text | None = None
    detail: Text | None = None


class Comparison(JsonModel):
    """The two trees that the diff, the tests and the coverage are all about."""

    base: Text
    merge_base: str | None
    head: str
    dirty: bool = False
    """Uncommitted work is included."""
    last_commit: bool = False
    """There was nothing to compare, so the report is on the last commit."""
    merged_head: str | None = None
    """`head` is a merge of this commit into the base."""


class File(JsonModel):
    path: Text
    status: FileStatus
    old_path: Text | None = None


class Symbol(JsonModel):
    name: Text
    kind: Literal["function", "class"]
    status: Literal["added", "modified", "deleted"]


class FileScope(JsonModel):
    path: Text
    added: int
    removed: int
    symbols: list[Symbol] = []
    hunks: list[Hunk] | None = None
    """Null where the diff is too long to carry, or the file is untracked and not code."""

    def symbols_in_words(self, file: File, say: MessageCatalog, limit: int) -> str:
        """In a file that came or went, it goes without saying that each symbol did."""
        keys = [f"change.{'modified' if each.status == file.status else each.status}" for each in self.symbols]
        return say.listed([say(key, name=f"`{s.name}`") for key, s in zip(keys, self.symbols, strict=True)], limit)


class SuiteResult(JsonModel):
    name: str
    status: SuiteStatus
    reason: Text
    """Why the suite was selected, or why it could not run."""
    tests: list[Text] = []
    failed: list[Text] = []
    whole: bool = True
    """False where the at-risk selection narrowed the suite."""
    excused: list[Text] = []
    """Files that import the change, but of which the map shows that no test reaches it."""
    flaky: list[Text] = []
    """Tests that failed, and passed on retry. They still count as failed."""
    tolerated: list[Text] = []
    """Tests that failed, but do not block because the policy quarantines them or tolerates failures of the base."""
    failed_on_base: list[Text] = []
    """Tests that fail with the same error when the same selection runs on the base."""
    deselected: int = 0
    """How many tests the at-risk selection did not run."""
    passed: int = 0
    skipped: int = 0
    seconds: float = 0
    device: str | None = None
    """What it ran on: `cpu` or a hardware label."""
    absent_hardware: str | None = None
    flag: str | None = None
    rerun: Text | None = None
    """A shell command, from the top of the repository, that runs just the failures."""


class LeftOut(JsonModel):
    name: str
    reason: Text


class Counts(JsonModel):
    percent: float | None
    hits: int
    partials: int
    misses: int

    @classmethod
    def of(cls, hits: int, partials: int, misses: int) -> "Counts":
        lines = hits + partials + misses
        return cls(percent=100 * hits / lines if lines else None, hits=hits, partials=partials, misses=misses)

    @property
    def lines(self) -> int:
        return self.hits + self.partials + self.misses

    @property
    def shown(self) -> str:
        """Rounded down, so that a figure never looks as if it reached 100 % or a threshold when it did not."""
        return f"{10_000 * self.hits // self.lines / 100:g}%" if self.lines else "-"


class Totals(Counts):
    files: int
    branches: int


class FilePatch(Counts):
    path: Text
    missed: list[int]
    partial: list[int]
    hit: list[int] = []
    continued: dict[int, int] = {}
    """The first line of the statement, for each changed line that is not itself a first line."""
    project: Counts | None = None
    """The whole file."""


class FlagCoverage(JsonModel):
    name: Text
    patch: Counts
    project: Totals
    base: Totals | None = None
    carried: bool = False
    """Nothing ran under this flag, so its figures are the base's."""


class Unmeasured(JsonModel):
    path: Text
    language: str
    lines: int
    omitted: bool = False
    """By the project's own coverage settings."""


class Coverage(JsonModel):
    patch: Counts
    files: list[FilePatch] = []
    threshold: float | None = None
    project: Totals | None = None
    base: Totals | None = None
    comparison: Literal["comparable", "partial-run", "no-base", "other-suites"] = "no-base"
    """Whether `project` can be compared with `base`, or why not."""
    flags: list[FlagCoverage] = []
    not_measured: list[Unmeasured] = []
    base_commit: str | None = None
    """The commit that `base` was measured on: the merge base, or its nearest ancestor with a report."""
    carried_suites: list[Text] = []
    """Suites that did not run, whose coverage of unchanged files is taken from the base."""


LineNumber = Annotated[int, Field(ge=0, lt=1 << 31)]


class FileLines(JsonModel):
    ran: list[LineNumber]
    missed: list[LineNumber]
    branches: dict[LineNumber, tuple[int, list[Annotated[str, Field(min_length=1)]]]] = {}
    """For a line, how many ways lead out of it, and the names of those never taken."""


class Lines(JsonModel):
    flags: dict[str, dict[Text, FileLines]]
    omitted: list[Text] = []
    """Files that the project's own coverage settings leave out."""


Outcome = Literal["passed", "failed", "error"]
Evidence = Literal["assertion", "exception", "hang", "absence"]  # the strongest first


class Proof(JsonModel):
    """One test, with the change's source undone and with it in place."""

    test: Text
    base: Outcome
    head: Outcome
    evidence: Evidence | None = None
    """How it fails on the base, where it does so twice and passes on the head. `absence`: it uses something new."""
    message: Text | None = None


class Undoing(JsonModel):
    """What came of running, without the change's source, the tests that could notice."""

    tests: int = 0
    """How many of them passed all the same."""
    covered: bool = False
    """Whether any of the changed statements ran."""
    files: list[Text] = []
    """The files of those, the one with most first."""
    suite: Text | None = None
    """The suite of that file."""
    obstacle: Text | None = None
    """Why nothing can be concluded."""


class Mutants(JsonModel):
    caught: int = 0
    survived: int = 0
    untried: int = 0
    """For want of time, or because the tests could not be run on a copy."""


class Assist(JsonModel):
    """What a language model wrote. Nothing depends on it."""

    model: Text
    overview: Text
    motivation: Text
    files_left_out: int = 0


class Report(JsonModel):
    version: Literal[1] = Field(default=1, alias="schema")
    verdict: Verdict
    findings: list[Finding] = []
    suggested_title: Text | None = None
    suggested_body: Text | None = None
    impact: list[str] = []
    files: list[File] = []
    suites: list[SuiteResult] = []
    coverage: Coverage | None = None
    proof: list[Proof] = []
    waived_verdict: Verdict | None = None
    """What the verdict would be if the policy were not advisory."""
    steps: list[str] = []
    """The steps that ran."""
    lang: Lang = "en"
    title: Text | None = None
    target: Text | None = None
    change: Comparison | None = None
    scope: list[FileScope] = []
    suites_left_out: list[LeftOut] = []
    lines: Lines | None = None
    """Every file's coverage by flag, from `checks run --for-post`."""
    undoing: Undoing | None = None
    """Null where no test had to notice, or one did."""
    mutants: Mutants | None = None
    assist: Assist | None = None

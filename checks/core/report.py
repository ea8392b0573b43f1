"""The result of a run, from which every output format is rendered.

The JSON form of these models is public (docs/report.schema.json is generated from them). Keys may be added, but never
renamed, removed or given another type. "Base" is the merge base, and "head" is the version that is being checked.
"""

from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from checks.core.change import FileStatus, Hunk
from checks.core.messages import Lang, MessageCatalog
from checks.core.rule import Level

Verdict = Literal["pass", "fail", "incomplete"]
SuiteStatus = Literal["passed", "failed", "skipped", "error", "planned"]


def _replace_surrogates(value: object) -> object:
    """Python keeps the undecodable bytes of a file name as surrogate characters, which JSON cannot hold."""
    return value.encode(errors="replace").decode() if isinstance(value, str) else value


Text = Annotated[str, BeforeValidator(_replace_surrogates)]


class JsonModel(BaseModel):
    """The base class of the immutable models that are stored as JSON."""

    model_config = ConfigDict(frozen=True, defer_build=True, serialize_by_alias=True)


class Finding(JsonModel):
    """One problem that a rule found."""

    rule: str
    level: Level
    message: Text
    path: Text | None = None
    line: int | None = None
    fix: Text | None = None
    """Advice on how to resolve the finding."""
    detail: Text | None = None
    """Evidence that takes several lines, such as a traceback."""


# The change


class Comparison(JsonModel):
    """The two versions that were compared. Every line number in the report refers to them."""

    base: Text
    merge_base: str | None
    head: str
    dirty: bool = False
    """True if uncommitted changes are included."""
    last_commit: bool = False
    """True if the working tree equals the base, so that the report is about the last commit."""
    merged_head: str | None = None
    """Set if `head` is a merge of this commit into the base."""
    uncommitted: list[Text] = []
    """The tracked files with uncommitted edits, and the untracked source files."""


class File(JsonModel):
    """A changed file."""

    path: Text
    status: FileStatus
    old_path: Text | None = None


class Symbol(JsonModel):
    """A changed function or class."""

    name: Text
    kind: Literal["function", "class"]
    status: Literal["added", "modified", "deleted"]


class FileScope(JsonModel):
    """What changed within one file."""

    path: Text
    added: int
    removed: int
    symbols: list[Symbol] = []
    hunks: list[Hunk] | None = None
    """Null if the diff is too long to include, or if the file is untracked and is not source code."""

    def symbols_in_words(self, file: File, say: MessageCatalog, limit: int) -> str:
        """Return the first `limit` symbols as text, such as "`total`, `Cart` (new)"."""
        descriptions = []
        for symbol in self.symbols:
            # Every symbol of a new or deleted file is new or deleted too, so that is not repeated for each.
            status = "modified" if symbol.status == file.status else symbol.status
            descriptions.append(say(f"change.{status}", name=f"`{symbol.name}`"))
        return say.listed(descriptions, limit)


# The `tests` step


class SuiteResult(JsonModel):
    """The outcome of one selected suite."""

    name: str
    status: SuiteStatus
    reason: Text
    """Why the suite was selected, or why it could not run."""
    tests: list[Text] = []
    """The selected test files, or single tests where only part of a file was selected."""
    failed: list[Text] = []
    whole: bool = True
    """False if the at-risk selection left out some of the suite's tests."""
    excused: list[Text] = []
    """Test files that import the change, but were left out because none of their tests executed it in earlier runs."""
    flaky: list[Text] = []
    """Tests that failed, and passed on retry. They still count as failed."""
    tolerated: list[Text] = []
    """Tests that failed, but do not block because the policy quarantines them or tolerates failures of the base."""
    failed_on_base: list[Text] = []
    """Tests that fail with the same error when the same selection runs on the base."""
    deselected: int = 0
    """The number of tests that the at-risk selection did not run."""
    passed: int = 0
    skipped: int = 0
    seconds: float = 0
    device: str | None = None
    """What the suite ran on: `cpu` or a hardware label."""
    absent_hardware: str | None = None
    """The label of the hardware that the suite asks for, if the machine did not have it."""
    flag: str | None = None
    """The name under which the suite's coverage is reported."""
    rerun: Text | None = None
    """A shell command that runs only the failed tests, from the top of the repository."""
    shard: Text | None = None
    """Which part of the suite ran, such as `2/4`. The other fields are then about that part."""
    variant: Text | None = None
    """The Python and the system of the CI job, if the policy names several. The bot reads it from the job's name."""


class FailureHistory(JsonModel):
    """How often a test that fails in this change has also failed on the default branch."""

    test: Text
    branch: Text
    runs: int
    """The number of recent runs on that branch that were looked at."""
    failed_runs: list[Text]
    """The web pages of those in which the test failed, newest first."""
    quarantine_entry: Text
    """The test's ID as the policy's `quarantine` needs it."""


class LeftOut(JsonModel):
    """A suite that was not selected."""

    name: str
    reason: Text


# The `commands` and `measure` steps


class CommandProblem(JsonModel):
    """A failed test from a command's JUnit file, or a diagnostic from its SARIF file."""

    name: Text
    """The test's name, or the diagnostic's code."""
    message: Text
    path: Text | None = None
    line: int | None = None
    detail: Text | None = None


class CommandResult(JsonModel):
    """The outcome of one of the policy's commands."""

    name: str
    status: Literal["passed", "failed", "skipped", "planned"]
    seconds: float = 0
    cause: Text | None = None
    """Why the command failed, if its exit code or a missing result file says that it did."""
    excerpt: Text | None = None
    """The part of its output that shows the cause."""
    passed: int = 0
    """The number of passed tests in its JUnit files. `failed` and `skipped` count the others."""
    failed: int = 0
    skipped: int = 0
    failures: list[CommandProblem] = []
    diagnostics: list[CommandProblem] = []
    rewritten: list[Text] = []
    """The tracked files that the command edited in its copy of the working tree."""
    diff: Text | None = None
    """The start of those edits."""


MeasurementStatus = Literal["same", "better", "worse", "changed", "unclear", "added", "removed"]
FiniteFloat = Annotated[float, Field(allow_inf_nan=False)]


class Measurement(JsonModel):
    """One number of a measurement, on the base and on the head. A number that varies between runs is their mean."""

    name: str
    key: Text
    base: FiniteFloat | None
    head: FiniteFloat | None
    status: MeasurementStatus
    """`same` means within the tolerance. `changed` is a move past it where no direction is better."""
    interval: tuple[FiniteFloat, FiniteFloat] | None = None
    """The confidence interval of `head - base`, if the number varies between runs."""
    items: int = 0
    """For a list, its length. `base` and `head` are then the means of its items."""
    moved_items: int = 0
    """For a list, how many items moved past the tolerance. The furthest follow, with keys such as `a[3]`."""


class MeasurementRun(JsonModel):
    """Whether one of the policy's measurements gave numbers."""

    name: str
    status: Literal["measured", "head-failed", "base-failed", "skipped", "planned"]
    rounds: int = 0
    """How many runs of each side the result rests on."""
    device: str | None = None
    cause: Text | None = None
    excerpt: Text | None = None


# The `coverage` step


class Counts(JsonModel):
    """Statements that ran and took every branch (hits), ran but missed a branch (partials), or never ran (misses)."""

    percent: float | None
    hits: int
    partials: int
    misses: int

    @classmethod
    def of(cls, hits: int, partials: int, misses: int) -> "Counts":
        statements = hits + partials + misses
        percent = 100 * hits / statements if statements else None
        return cls(percent=percent, hits=hits, partials=partials, misses=misses)

    @property
    def lines(self) -> int:
        """The number of statements."""
        return self.hits + self.partials + self.misses

    @property
    def shown(self) -> str:
        """The percentage as text. It is rounded down, so it never seems to reach a threshold that it misses."""
        if not self.lines:
            return "-"
        hundredths_of_a_percent = 10_000 * self.hits // self.lines
        return f"{hundredths_of_a_percent / 100:g}%"


class Totals(Counts):
    """The coverage of a whole project."""

    files: int
    branches: int


class FilePatch(Counts):
    """The coverage of the changed statements in one file. Each statement is listed by its first line."""

    path: Text
    missed: list[int]
    partial: list[int]
    hit: list[int] = []
    continued: dict[int, int] = {}
    """For each changed line in the middle of a statement, the line on which that statement starts."""
    project: Counts | None = None
    """The coverage of the whole file, or None if only the change was measured."""


class FlagCoverage(JsonModel):
    """The coverage under one flag. A flag names a group of suites or reports, such as `GPU`."""

    name: Text
    patch: Counts
    project: Totals | None
    """None if only the change was measured."""
    base: Totals | None = None
    carried: bool = False
    """True if nothing ran under this flag, so that its figures are the base's."""


class ComponentCoverage(JsonModel):
    """The coverage of one of the policy's components, which is a named set of paths."""

    name: Text
    patch: Counts
    project: Totals | None
    """None if only the change was measured."""


class Unmeasured(JsonModel):
    """A changed source file for which there is no coverage data."""

    path: Text
    language: str
    lines: int
    omitted: bool = False
    """True if the project's own coverage.py settings omit the file."""


BaseComparison = Literal["comparable", "patch-only", "partial-run", "no-base", "other-suites"]


class Coverage(JsonModel):
    """The coverage of the changed statements (patch) and of all statements (project)."""

    patch: Counts
    files: list[FilePatch] = []
    threshold: float | None = None
    project: Totals | None = None
    base: Totals | None = None
    comparison: BaseComparison = "no-base"
    """Whether `project` can be compared with `base`, or why not."""
    flags: list[FlagCoverage] = []
    components: list[ComponentCoverage] = []
    not_measured: list[Unmeasured] = []
    base_commit: str | None = None
    """The commit that `base` was measured on: the merge base, or its nearest ancestor that has a report."""
    carried_suites: list[Text] = []
    """Suites that did not run, whose coverage of unchanged files is taken from the base."""


LineNumber = Annotated[int, Field(ge=0, lt=1 << 31)]
BranchName = Annotated[str, Field(min_length=1)]


class FileLines(JsonModel):
    """The line-by-line coverage of one file."""

    ran: list[LineNumber]
    missed: list[LineNumber]
    branches: dict[LineNumber, tuple[int, list[BranchName]]] = {}
    """For each line that branches, the number of its branches and the names of those that were never taken."""


class Lines(JsonModel):
    """The line-by-line coverage of every file, which a CI job passes to the bot."""

    flags: dict[str, dict[Text, FileLines]]
    """For each flag, the coverage of each file by its path."""
    omitted: list[Text] = []
    """Files that the project's own coverage.py settings omit."""
    patch_only: bool = False
    """True if only the change was measured, so that `flags` holds only the changed files' traced lines."""


# The `proof`, `mutants`, `compare` and `assist` steps

Outcome = Literal["passed", "failed", "error"]
# The ways in which a test can fail without the change, from the most convincing to the least.
Evidence = Literal["assertion", "exception", "hang", "absence"]


class Proof(JsonModel):
    """The outcome of one test without the change's source files (base) and with them (head)."""

    test: Text
    base: Outcome
    head: Outcome
    evidence: Evidence | None = None
    """How the test fails, if it fails twice on the base and passes on the head. `absence`: it uses a new name."""
    message: Text | None = None
    """The error on the base."""


class Undoing(JsonModel):
    """What happened when a fix was undone and no test failed."""

    tests: int = 0
    """The number of tests that passed without the fix."""
    covered: bool = False
    """True if some test executes a changed statement."""
    files: list[Text] = []
    """The files of the tests that passed, starting with the file that has the most."""
    suite: Text | None = None
    """The suite that those files belong to."""
    obstacle: Text | None = None
    """Why the result is inconclusive, if it is."""


class Mutants(JsonModel):
    """The number of mutants that made a test fail (caught), that did not (survived), and that were not tried."""

    caught: int = 0
    survived: int = 0
    untried: int = 0
    """Time ran out, or the tests could not run in a copy of the working tree."""


class BehaviourDifference(JsonModel):
    """An input on which the base and the head behave differently. It has repeated in several new processes."""

    path: Text
    line: int | None = None
    """A changed line that the input reaches."""
    call: Text
    """Python code, which may have several lines. The last line is the expression that differs."""
    base: Text
    """A literal value, or a phrase that starts with `raises`, `prints` or `warns`."""
    head: Text
    crash: bool = False
    """True if the head raises an exception that no `raise` statement of the project asked for."""
    ordinary: bool = True
    """False if the input needs a private name or an undeclared type, or if only the rounding of floats differs."""


class InputSearch(JsonModel):
    """How far the search for differences got."""

    inputs: int = 0
    """The number of generated inputs that ran on both versions and reached the changed code."""
    seconds: float = 0
    obstacle: Text | None = None
    """Why no input could be compared, if none was."""


class SuggestedTests(JsonModel):
    """New tests that pass on the head, and fail on the base or on a surviving mutant."""

    patch: Text
    """A patch for `git apply` at the top of the repository."""
    tests: list[Text] = []
    """The IDs of the tests."""
    applied: bool = False
    """True if `--write-tests` has applied the patch to the working tree."""


class Assist(JsonModel):
    """What a language model wrote about the change. It never affects the verdict."""

    model: Text
    overview: Text
    motivation: Text
    files_left_out: int = 0
    """The number of files that the model saw only in part, or not at all."""


class Report(JsonModel):
    """The result of `checks run`, `checks lint`, `checks plan`, `checks coverage` or `checks post`."""

    version: Literal[1] = Field(default=1, alias="schema")
    verdict: Verdict
    findings: list[Finding] = []
    suggested_title: Text | None = None
    suggested_body: Text | None = None
    impact: list[str] = []
    """The policy's `impact` tags that match the changed paths."""
    files: list[File] = []
    suites: list[SuiteResult] = []
    coverage: Coverage | None = None
    proof: list[Proof] = []
    waived_verdict: Verdict | None = None
    """What the verdict would be if the policy were not advisory."""
    steps: list[str] = []
    """The names of the steps that ran."""
    lang: Lang = "en"
    title: Text | None = None
    target: Text | None = None
    change: Comparison | None = None
    scope: list[FileScope] = []
    """One entry for each entry of `files`, in the same order."""
    suites_left_out: list[LeftOut] = []
    failure_history: list[FailureHistory] = []
    """Only the bot sets this."""
    pytest_args: list[Text] = []
    """The arguments after `--` on the command line, which every suite was given."""
    commands: list[CommandResult] = []
    measurements: list[Measurement] = []
    measurement_runs: list[MeasurementRun] = []
    lines: Lines | None = None
    """Only `checks run --for-post` sets this."""
    undoing: Undoing | None = None
    """Null if the change is not a fix, or if a test fails without it."""
    mutants: Mutants | None = None
    differences: list[BehaviourDifference] = []
    input_search: InputSearch | None = None
    """Null if the base and the head were not compared on generated inputs."""
    suggested_tests: SuggestedTests | None = None
    assist: Assist | None = None

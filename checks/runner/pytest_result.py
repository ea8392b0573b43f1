"""What happened in one pytest run. Paths and test IDs are relative to the top of the repository."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from checks.core.test_id import TestId

Ending = Literal["finished", "timeout", "crash", "refused", "stopped"]
"""How a run ended.

- `finished`: pytest ran every test, or a failure explains why it did not. Tests may have failed.
- `timeout`: `checks` killed pytest at the time limit.
- `crash`: the process died, or exited before the end of pytest's session.
- `refused`: pytest rejected its arguments or settings.
- `stopped`: pytest shut down normally, but early or with an error status, and no failure explains that.
"""
NonFailingOutcome = Literal["passed", "skipped"]


@dataclass(frozen=True)
class TestFailure:
    __test__ = False  # pytest must not collect this class when a test module imports it

    test: TestId
    """The test that failed, or the file that could not be collected."""
    is_collection_error: bool
    message: str
    """The first line of the error."""
    path: str | None
    """The file of the innermost frame that lies in the repository. If there is no such frame, the test's file."""
    line: int | None
    detail: str
    """The end of the traceback."""
    in_call: bool = False
    """True if the test function itself failed, and not a fixture."""

    # The `tests` step fills these in after the run.
    on_base: bool = False
    """True if the test fails with the same error when the same tests run on the base commit."""
    passed_on_retry: bool = False
    quarantined: bool = False
    """True if the policy's `quarantine` names the test."""


@dataclass(frozen=True)
class ShadowedImport:
    """The tests imported another copy of a source file, such as an installed one, so they did not test that file."""

    path: str
    """The file in the repository that the tests should have imported."""
    module: str
    copy: str
    """The absolute path of the file that they imported instead."""


@dataclass(frozen=True)
class PytestResult:
    ending: Ending
    exit_status: str
    """The status as a message shows it, such as `exit 1` or `SIGSEGV`."""
    seconds: float
    complete: bool = False
    """True if every collected test ran. A run that `-x` cut short is finished but not complete."""

    passed: int = 0
    skipped: int = 0
    skip_reason: str = ""
    """The reason of the first skip."""
    deselected: int = 0
    """The number of tests that `--at-risk` left out."""
    outcomes: Mapping[TestId, NonFailingOutcome] = field(default_factory=dict)
    """The outcome of each test that did not fail."""
    failures: tuple[TestFailure, ...] = ()
    unfinished_tests: tuple[TestId, ...] = ()
    """The tests that started and never ended."""
    seconds_by_file: Mapping[str, float] = field(default_factory=dict)
    """How long the tests of each file took."""

    location: tuple[str, int] | None = None
    """The innermost file and line of the repository that was running at a timeout or a crash."""
    usage_error: str = ""
    """The last error that pytest printed. If the ending is `refused`, it says why."""
    output: str = ""
    """The last few lines of pytest's output, or after a timeout those of its stacks, to show in a finding."""
    log: str = ""
    """pytest's output, to save as the suite's log. Only the end of a very long output is kept."""

    shadowed_imports: tuple[ShadowedImport, ...] = ()
    extension_modules: Mapping[str, Path] = field(default_factory=dict)
    """The file of each extension module that was imported, by the module's name."""
    cov_failure: str | None = None
    """pytest-cov's message, if coverage was below its threshold."""
    ignored_cov_threshold: bool = False
    needs_untraced_run: bool = False
    """True if nothing ran, because pytest-cov has a threshold and cannot measure while `checks` does."""
    was_forked: bool = False
    """True for an experiment that a fork server ran. Its first failing test passes there without the edits."""

    # The `tests` step fills these in after the run.
    tolerated: tuple[TestFailure, ...] = ()
    """The failures that the policy keeps from blocking. They are not in `failures`."""
    broken_by_tracer: tuple[TestId, ...] = ()
    """The tests that fail only while coverage is measured. They count as passed."""

    @property
    def first_failed_function(self) -> TestId | None:
        """The first test function that failed or hung. None if there is none, as when pytest failed to collect."""
        failed_tests = [failure.test for failure in self.failures if not failure.is_collection_error]
        failed_tests += self.unfinished_tests
        return failed_tests[0].function if failed_tests else None

    def passed_among(self, tests: Iterable[TestId]) -> list[TestId]:
        return [test for test in tests if self.outcomes.get(test) == "passed"]

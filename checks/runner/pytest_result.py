"""What happened when pytest ran one suite. Paths and test ids start at the top of the repository."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

# refused: pytest rejected its arguments or settings. stopped: it ended in order, but early or with an error of its own.
Ending = Literal["finished", "timeout", "crash", "refused", "stopped"]


@dataclass(frozen=True)
class TestFailure:
    test: str  # a node id, or the file that could not be collected
    is_collection_error: bool
    message: str
    path: str | None
    line: int | None
    detail: str
    in_call: bool = False  # in the test itself, and not in a fixture
    on_base: bool = False  # the same selection fails there with the same error
    passed_on_retry: bool = False
    quarantined: bool = False


@dataclass(frozen=True)
class ShadowedImport:
    """Another version of a changed file, which the tests imported in its place."""

    path: str
    module: str
    copy: str  # an absolute path


@dataclass(frozen=True)
class PytestResult:
    ending: Ending
    exit: str  # the exit status or signal, in words
    seconds: float
    passed: int = 0
    skipped: int = 0
    skip_reason: str = ""
    failures: tuple[TestFailure, ...] = ()
    unfinished_tests: tuple[str, ...] = ()  # tests that began and never ended
    location: tuple[str, int] | None = None  # the project's innermost line at a hang or crash
    output: str = ""  # the end of what pytest printed
    usage_error: str = ""  # why pytest refused
    shadowed_imports: tuple[ShadowedImport, ...] = ()
    log: str = ""  # the end of pytest's output, to keep
    outcomes: Mapping[str, str] = field(default_factory=dict)  # `passed` or `skipped`, for the tests that did not fail
    complete: bool = False  # every test that was collected ran
    extensions: Mapping[str, Path] = field(default_factory=dict)  # the extension modules that were imported, by name
    deselected: int = 0  # the tests that the at-risk selection left out
    tolerated: tuple[TestFailure, ...] = ()  # failures that the policy keeps from blocking; they are not in `failures`
    broken_by_tracer: tuple[str, ...] = ()  # tests that fail only while coverage is measured, and count as passed
    cov_failure: str | None = None  # pytest-cov's message, where its threshold was missed
    needs_untraced_run: bool = False  # nothing ran, because pytest-cov has a threshold and needs the tracer itself

    def passed_among(self, tests: Iterable[str]) -> list[str]:
        return [test for test in tests if self.outcomes.get(test) == "passed"]

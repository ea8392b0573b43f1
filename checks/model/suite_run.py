"""What happened when pytest ran one suite. Paths and test ids start at the top of the repository."""

from dataclasses import dataclass
from typing import Literal

# refused: pytest rejected its arguments or settings. stopped: it ended in order, but early or with an error of its own.
Ending = Literal["finished", "timeout", "crash", "refused", "stopped"]


@dataclass(frozen=True)
class Failure:
    test: str  # a node id, or the file that could not be collected
    collecting: bool
    message: str
    path: str | None
    line: int | None
    detail: str


@dataclass(frozen=True)
class SuiteRun:
    ending: Ending
    exit: str  # the exit status or signal, in words
    seconds: float
    passed: int = 0
    skipped: int = 0
    skip_reason: str = ""
    failures: tuple[Failure, ...] = ()
    running: tuple[str, ...] = ()  # tests that began and never ended
    place: tuple[str, int] | None = None  # the project's innermost line at a hang or crash
    output: str = ""  # the end of what pytest printed
    complaint: str = ""  # why pytest refused
    strangers: tuple[tuple[str, str], ...] = ()  # changed files, each with the other copy that was imported instead
    log: str = ""  # more of it, to keep

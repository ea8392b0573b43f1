"""One line of a CI job's log, after timestamps, colours and the CI system's markers have been removed.

The runner is the program of the CI system that runs a job's steps. It writes lines of its own between their output.
"""

from typing import Literal, NamedTuple

Role = Literal[
    "output",  # one of the job's own commands printed the line
    "error-annotation",  # output that is marked as an error, as with `##[error]` on GitHub
    "runner-note",  # a remark of the runner, or its echo of a command; such a line is never evidence of a failure
    "step-started",
    "step-passed",
    "step-failed",
    "cleanup-started",  # the job's own steps are over
    "job-started",  # only for a CI system that also marks the end of every job, so that a cut-off log can be recognised
    "job-ended",  # only for a CI system that marks every failure, so that a job with no such mark has passed
    "job-passed",
    "job-failed",
]


class LogLine(NamedTuple):
    number: int
    """The line's number in the original log, counted from 1."""
    text: str
    role: Role = "output"
    is_red: bool = False
    """Whether any part of the line was printed in red."""

    @property
    def is_from_command(self) -> bool:
        """Whether one of the job's commands printed the line, as opposed to the runner."""
        return self.role in ("output", "error-annotation")

    @property
    def is_failure_notice(self) -> bool:
        """Whether the runner says in this line that a step or the job failed."""
        return self.role in ("step-failed", "job-failed")

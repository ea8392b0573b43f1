"""A CI job's log as lines, without the dress of the system that ran it."""

from typing import Literal, NamedTuple

Role = Literal[
    "output",  # what the job's own commands printed
    "script",  # the runner's echo of commands and settings, which is no evidence
    "step",  # a step begins
    "passed",  # the runner says that the step passed
    "failed",  # the runner says that the step failed
    "flagged",  # the runner, or a tool through it, marks the line as an error
    "cleanup",  # the job's own steps are over
]


class LogLine(NamedTuple):
    number: int  # from 1, split on LF
    text: str
    role: Role = "output"
    red: bool = False

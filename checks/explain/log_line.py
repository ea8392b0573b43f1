"""A CI job's log as lines, without the dress of the system that ran it."""

from typing import Literal, NamedTuple

Role = Literal[
    "output",  # what the job's own commands printed
    "flagged",  # output that the runner marks as an error
    "aside",  # the runner's remarks and its echo of commands, which are no evidence
    "step",  # a step begins
    "step-passed",
    "step-failed",
    "cleanup",  # the job's own steps are over
    "job-began",  # on a system that always says so when a job ends
    "job-ended",  # on a system that flags every failure, so that a job without one passed
    "job-passed",
    "job-failed",
]


class LogLine(NamedTuple):
    number: int  # from 1
    text: str
    role: Role = "output"
    red: bool = False

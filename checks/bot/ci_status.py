"""The state of a commit's CI. Its JSON form is public: keys may be added, but never renamed, removed or retyped."""

from collections.abc import Sequence
from typing import Literal, get_args

from pydantic import Field

from checks.core.report import JsonModel, Text, Verdict
from checks.explain.explanation import Explanation

JobState = Literal["failed", "running", "waiting", "skipped", "passed"]  # in the order in which they are shown


class Job(JsonModel):
    """A check run or a commit status, as it last stood."""

    name: Text
    state: JobState
    workflow: Text | None = None
    required: bool = False
    reruns: int = 0
    seconds: int | None = None
    url: Text | None = None
    summary: Text | None = None
    """What the job says of itself."""
    id: int | None = None
    run_id: int | None = None
    """The workflow run, for a job of GitHub Actions."""
    app_id: int | None = None
    passed_on_rerun: bool = False
    fails_on_base: bool = False
    skipped_by: Text | None = None
    explanation: Explanation | None = None

    @property
    def duration(self) -> str:
        minutes, seconds = divmod(self.seconds or 0, 60)
        return "" if self.seconds is None else f"{minutes}m{seconds}s" if minutes else f"{seconds}s"

    @property
    def label(self) -> str:
        return f"{self.workflow} / {self.name}" if self.workflow not in (None, self.name) else self.name


class JobCounts(JsonModel):
    jobs: int
    reruns: int
    passed: int
    failed: int
    running: int
    waiting: int
    skipped: int

    @classmethod
    def of(cls, jobs: Sequence[Job]) -> "JobCounts":
        states = {state: sum(job.state == state for job in jobs) for state in get_args(JobState)}
        return cls(jobs=len(jobs), reruns=sum(job.reruns for job in jobs), **states)

    @property
    def verdict(self) -> Verdict:
        return "fail" if self.failed else "incomplete" if self.running or self.waiting else "pass"


class Status(JsonModel):
    version: Literal[1] = Field(default=1, alias="schema")
    verdict: Verdict
    """Of the required jobs, or of all jobs where none is required."""
    head: str
    merge_base: str | None
    target: Text
    totals: JobCounts
    required: JobCounts
    optional: JobCounts
    jobs: list[Job]

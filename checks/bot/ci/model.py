"""The result of `checks status`. Its JSON form is public: keys may be added, but never renamed, removed or retyped."""

from collections import Counter
from collections.abc import Sequence
from typing import Literal

from pydantic import Field

from checks.core.report import JsonModel, Text, Verdict
from checks.core.workflow_names import REQUIRED_CHECK
from checks.explain.explanation import Explanation

JobState = Literal["failed", "running", "waiting", "skipped", "passed"]  # jobs are listed in this order


class Job(JsonModel):
    """The latest result of a check run or a commit status."""

    name: Text
    state: JobState
    workflow: Text | None = None
    """The name of the workflow, for a job of GitHub Actions."""
    required: bool = False
    """Whether the base branch's protection or rulesets require the job to pass."""
    reruns: int = 0
    seconds: int | None = None
    url: Text | None = None
    summary: Text | None = None
    """The title of the check run's output, or the description of the commit status."""
    id: int | None = None
    """The ID of the check run. A commit status has none, and nor does a workflow run that has no jobs yet."""
    run_id: int | None = None
    """The ID of the workflow run, for a job of GitHub Actions."""
    app_id: int | None = None
    """The ID of the App that created the check run."""
    passed_on_rerun: bool = False
    """The job failed and then passed on the same commit, so it may be flaky."""
    fails_on_base: bool = False
    """The same job also fails on the base branch, so the pull request may not be the cause."""
    skipped_by: Text | None = None
    """The login of the maintainer who skipped the job with `/skip-ci`."""
    explanation: Explanation | None = None
    """What `checks explain` found in the log of a failed job."""

    @property
    def duration(self) -> str:
        """The job's time, such as `45s` or `1m9s`. It is empty if the time is unknown."""
        if self.seconds is None:
            return ""
        minutes, seconds = divmod(self.seconds, 60)
        return f"{minutes}m{seconds}s" if minutes else f"{seconds}s"

    @property
    def label(self) -> str:
        """The name that GitHub displays, such as `ci / unit`."""
        if self.workflow is None or self.workflow == self.name:
            return self.name
        return f"{self.workflow} / {self.name}"

    @property
    def is_bot_verdict(self) -> bool:
        """Whether this is the check in which the bot publishes its verdict, rather than a job that runs something."""
        return self.label == REQUIRED_CHECK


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
        states = Counter(job.state for job in jobs)
        return cls(
            jobs=len(jobs),
            reruns=sum(job.reruns for job in jobs),
            passed=states["passed"],
            failed=states["failed"],
            running=states["running"],
            waiting=states["waiting"],
            skipped=states["skipped"],
        )

    @property
    def verdict(self) -> Verdict:
        if self.failed:
            return "fail"
        if self.running or self.waiting:
            return "incomplete"
        return "pass"


class CiStatus(JsonModel):
    version: Literal[1] = Field(default=1, alias="schema")
    verdict: Verdict
    """The result of the required jobs, or of all jobs if none is required."""
    head: str
    merge_base: str | None
    target: Text
    """The name of the base branch."""
    totals: JobCounts
    required: JobCounts
    optional: JobCounts
    jobs: list[Job]

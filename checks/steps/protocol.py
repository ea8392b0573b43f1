"""The interface that every step implements."""

from typing import TYPE_CHECKING, Protocol, TypeVar

from checks.context import RunContext
from checks.steps.ci_results import CiResults
from checks.steps.report_builder import ReportBuilder

if TYPE_CHECKING:  # `checks lint` uses one step, and would start more slowly if it imported the test runner
    from checks.steps.local_environment import LocalEnvironment

Data = TypeVar("Data")


class Step(Protocol[Data]):
    """One stage of a run. It gets its data from `collect` or from `merge`, and `judge` turns the data into findings.

    A developer's machine and a CI job call `collect`. The bot, which holds a write token and must not run the pull
    request's code, calls `merge` instead. All three then call the same `judge`, so they apply the same rules.
    """

    def may_overlap_tests(self, context: RunContext) -> bool:
        """Return whether this step may run while the tests do. It must not disturb them, nor provide their input."""
        return False

    def collect(self, context: RunContext, local: "LocalEnvironment") -> Data | None:
        """Run whatever the step needs on this machine. Return None if the step does not apply to this run."""

    def merge(self, context: RunContext, ci: CiResults) -> Data | None:
        """Build the same data from the reports of the CI jobs. Return None if the step does not apply, or not yet."""

    def judge(self, context: RunContext, data: Data, report: ReportBuilder) -> None:
        """Add observations and results to the report. This may read the project's files, but must not run them."""

"""The `lint` step, and `checks lint`, which runs that step alone."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from checks.context import RunContext, read_run_context
from checks.core.change import PullRequest
from checks.core.errors import CannotCheck
from checks.core.report import Report
from checks.settings import Settings
from checks.steps.ci_results import CiResults
from checks.steps.lint.review import review_pull_request
from checks.steps.protocol import Step
from checks.steps.report_builder import ReportBuilder

if TYPE_CHECKING:  # `checks lint` would start more slowly if it imported the test runner
    from checks.steps.local_environment import LocalEnvironment


@dataclass(frozen=True)
class LintMode:
    """The lint rules only read the pull request's text, so there is nothing to collect except how to apply them."""

    offer_description: bool
    """Whether to draft a description if there is none, which helps before the pull request is opened."""


class LintStep(Step[LintMode]):
    def may_overlap_tests(self, context: RunContext) -> bool:
        return True

    def collect(self, context: RunContext, local: "LocalEnvironment") -> LintMode:
        return LintMode(offer_description=not context.change.last_commit)

    def merge(self, context: RunContext, ci: CiResults) -> LintMode:
        return LintMode(offer_description=False)

    def judge(self, context: RunContext, data: LintMode, report: ReportBuilder) -> None:
        review_pull_request(report, data.offer_description)


STEP = LintStep()


def lint_only(settings: Settings, pull_request: PullRequest, base: str | None, own_files: Sequence[Path]) -> Report:
    """Check a title and a description. A change in the working tree improves the suggestions, but is not required."""
    try:
        context = read_run_context(settings, base, pull_request, own_files)
    except CannotCheck:
        if base:  # the user asked for a comparison, so they must hear that it failed
            raise
        context = None
    if context and context.change.files and not context.change.last_commit:
        report = ReportBuilder.for_context(context)
    else:
        report = ReportBuilder(settings, pull_request)
    report.steps.append("lint")
    review_pull_request(report, offer_description=False)
    return report.build()

"""The `coverage` step, and `checks coverage`, which reads reports that other tools made."""

from collections.abc import Sequence

from pydantic import ValidationError

from checks.context import RunContext
from checks.core.report import Report
from checks.steps.ci_results import CiResults
from checks.steps.coverage.measurements import Flagged, Measured, from_reports, from_run
from checks.steps.coverage.merge import merge_ci_coverage
from checks.steps.coverage.summary import CoverageData, Figures, head_figures, report_coverage
from checks.steps.local_environment import LocalEnvironment
from checks.steps.protocol import Step
from checks.steps.report_builder import ReportBuilder
from checks.steps.tests.results import TestResults


class CoverageStep(Step[CoverageData]):
    def collect(self, context: RunContext, local: LocalEnvironment) -> CoverageData | None:
        tests = context.results.get(TestResults)
        if tests is None:
            return None
        measured = from_run(context, tests.traces, context.python_source_files)
        if context.options.for_post:
            return CoverageData(measured)
        ran_every_test = tests.is_complete and not tests.suites_left_out and all(suite.whole for suite in tests.suites)
        base = _read_base_figures(context, measured)
        if ran_every_test:
            _save_head_figures(context, measured)
        return CoverageData(measured, base, ran_every_test, ran_needed_tests=tests.is_complete)

    def merge(self, context: RunContext, ci: CiResults) -> CoverageData | None:
        tests = context.results.get(TestResults)
        if tests is None or tests.is_pending:
            return None
        return merge_ci_coverage(context, tests, ci)

    def judge(self, context: RunContext, data: CoverageData, report: ReportBuilder) -> None:
        if context.options.for_post:
            # One job runs one suite, so only the bot, which merges the lines of all jobs, can apply the threshold.
            report.lines = data.measured.lines()
        else:
            report_coverage(context, data, report)


STEP = CoverageStep()


def coverage_only(context: RunContext, reports: Sequence[Flagged]) -> Report:
    """Return a report of the patch coverage in `reports`, without running any test."""
    report = ReportBuilder.for_context(context)
    context.scope  # noqa: B018 - this property is computed now, while another process still reads a large report
    measured, report.observations = from_reports(context, reports, context.options.python)
    base = _read_base_figures(context, measured)
    _save_head_figures(context, measured)
    report.steps.append("coverage")
    report_coverage(context, CoverageData(measured, base), report)
    return report.build()


def _cache_file(commit: str | None, measured: Measured) -> str:
    # Figures from other tools' reports are never compared with figures from our own run.
    origin = "reports" if measured.elsewhere else "tests"
    return f"coverage/{commit}-{origin}.json"


def _read_base_figures(context: RunContext, measured: Measured) -> Figures | None:
    try:
        return Figures.model_validate(context.cache.read(_cache_file(context.change.merge_base, measured)))
    except ValidationError:
        return None


def _save_head_figures(context: RunContext, measured: Measured) -> None:
    """Keep this commit's project coverage, so that a later change that is based on it can be compared with it."""
    if measured.flags and not context.change.dirty:
        context.cache.write(
            _cache_file(context.change.head, measured), head_figures(context, measured).model_dump_json()
        )

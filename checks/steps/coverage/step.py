"""The `coverage` step, and the `checks coverage` command, which reads the reports of other tools instead."""

from collections.abc import Sequence

from checks.context import RunContext
from checks.core.report import Report
from checks.steps.ci_results import CiResults
from checks.steps.coverage.external_reports import ReportFile, measure_reports
from checks.steps.coverage.merge import merge_ci_coverage
from checks.steps.coverage.project_coverage import read_base_coverage, save_head_coverage
from checks.steps.coverage.results import CoverageResults
from checks.steps.coverage.summary import report_coverage
from checks.steps.coverage.traces import measure_test_run
from checks.steps.local_environment import LocalEnvironment
from checks.steps.protocol import Step
from checks.steps.report_builder import ReportBuilder
from checks.steps.tests.results import TestResults


class CoverageStep(Step[CoverageResults]):
    """This step runs no tests. It works from what coverage.py recorded during the `tests` step."""

    def collect(self, context: RunContext, local: LocalEnvironment) -> CoverageResults | None:
        tests = context.results.get(TestResults)
        if tests is None:
            return None
        measurements = measure_test_run(context, tests.traces)
        if context.options.for_post:
            return CoverageResults(measurements)
        ran_every_test = tests.is_complete and not tests.suites_left_out and all(suite.whole for suite in tests.suites)
        base = read_base_coverage(context, measurements)
        if ran_every_test:
            save_head_coverage(context, measurements)
        return CoverageResults(measurements, base, ran_every_test, ran_needed_tests=tests.is_complete)

    def merge(self, context: RunContext, ci: CiResults) -> CoverageResults | None:
        tests = context.results.get(TestResults)
        if tests is None or tests.is_pending:
            return None
        return merge_ci_coverage(context, tests, ci)

    def judge(self, context: RunContext, data: CoverageResults, report: ReportBuilder) -> None:
        if context.options.for_post:
            # One CI job runs one suite, so only the bot, which merges the lines of all jobs, can apply the threshold.
            report.lines = data.measurements.to_report_lines()
        else:
            report_coverage(context, data, report)


STEP = CoverageStep()


def coverage_only(context: RunContext, report_files: Sequence[ReportFile]) -> Report:
    """Return a report of the coverage that `report_files` hold, without running any test."""
    measurements, observations = measure_reports(context, report_files)
    base = read_base_coverage(context, measurements)
    save_head_coverage(context, measurements)

    report = ReportBuilder.for_context(context)
    report.steps.append("coverage")
    report.observations += observations
    report_coverage(context, CoverageResults(measurements, base), report)
    return report.build()

"""The `coverage` step, and the `checks coverage` command, which reads the reports of other tools instead."""

from collections.abc import Sequence
from dataclasses import replace

from checks.context import RunContext
from checks.core.report import Report
from checks.steps.ci_results import CiResults
from checks.steps.commands.policy import CommandsKeys
from checks.steps.commands.results import CommandResults
from checks.steps.coverage.external_reports import ReportFile, measure_reports
from checks.steps.coverage.from_commands import add_command_coverage
from checks.steps.coverage.measurements import Measurements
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
        commands = context.results.get(CommandResults) or CommandResults()
        of_suites = measure_test_run(context, tests.traces) if tests and context.policy.suites else None
        measurements, observations = add_command_coverage(context, of_suites, commands.coverage_reports)
        if measurements is None and not observations:
            return None
        results = CoverageResults(measurements or Measurements({}, frozenset()), observations=observations)
        if context.options.for_post:
            return results

        ran_needed_tests = commands.is_complete and (tests.is_complete if tests else not context.policy.suites)
        ran_every_suite = tests is None or (not tests.suites_left_out and all(suite.whole for suite in tests.suites))
        ran_every_test = ran_needed_tests and ran_every_suite and _ran_every_command_with_coverage(context, commands)
        base = read_base_coverage(context, results.measurements)
        if ran_every_test:
            save_head_coverage(context, results.measurements)
        return replace(results, base=base, ran_every_test=ran_every_test, ran_needed_tests=ran_needed_tests)

    def merge(self, context: RunContext, ci: CiResults) -> CoverageResults | None:
        tests = context.results.get(TestResults)
        commands = context.results.get(CommandResults) or CommandResults()
        if tests is None or tests.is_pending or any(command.status == "planned" for command in commands.commands):
            return None
        return merge_ci_coverage(context, tests, ci)

    def judge(self, context: RunContext, data: CoverageResults, report: ReportBuilder) -> None:
        report.observations += data.observations
        if context.options.for_post:
            # One CI job runs one suite, so only the bot, which merges the lines of all jobs, can apply the threshold.
            report.lines = data.measurements.to_report_lines()
        else:
            report_coverage(context, data, report)


STEP = CoverageStep()


def _ran_every_command_with_coverage(context: RunContext, commands: CommandResults) -> bool:
    names = {command.name for command in commands.commands}
    return all(name in names for name, command in CommandsKeys.of(context.policy).commands.items() if command.coverage)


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

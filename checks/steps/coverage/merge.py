"""Merges the coverage that the CI jobs reported, for the bot.

A pull request may run only some of the suites. So that project coverage stays comparable with the base branch's, the
other suites' coverage of unchanged files is *carried forward*, which means that it is taken from the base's reports.
"""

from collections.abc import Collection, Mapping

from checks.context import RunContext
from checks.core.coverage import CoverageByPath, merge_by_path
from checks.core.languages import PYTHON
from checks.core.report import Report
from checks.steps.ci_results import Baseline, CiResults
from checks.steps.coverage.measurements import Measurements, merge_report_lines
from checks.steps.coverage.project_coverage import ProjectCoverage
from checks.steps.coverage.results import CoverageResults
from checks.steps.tests.results import TestResults


def merge_ci_coverage(context: RunContext, tests: TestResults, ci: CiResults) -> CoverageResults:
    job_lines = [report.lines for report in ci.counted_reports if report.lines]
    measured_by_flag = merge_report_lines(job_lines, keep_path=lambda path: path in context.project.files)
    # The name and the flag of each suite that ran all of its tests under coverage.
    fully_measured_suites = {(suite.name, suite.flag) for suite in tests.suites if suite.whole and suite.flag}

    by_flag = measured_by_flag
    base = None
    carried_suites: set[str] = set()
    is_patch_only = any(lines.patch_only for lines in job_lines)
    baseline = None if is_patch_only else ci.find_baseline()
    if baseline:
        base_by_flag = merge_report_lines([report.lines for report in baseline.reports if report.lines])
        base = ProjectCoverage.of_test_run(baseline.commit, base_by_flag, context.project)
        carried_reports = _reports_to_carry_forward(baseline, fully_measured_suites)
        for report in carried_reports:
            carried_suites.update(suite.name for suite in report.suites)
        carried_lines = [report.lines for report in carried_reports if report.lines]
        carried_by_flag = merge_report_lines(carried_lines, keep_path=lambda path: path not in baseline.changed_paths)
        by_flag = _merge_flags(measured_by_flag, carried_by_flag)

    # A suite that ran and reported no lines covered nothing, which must not look as if there was nothing to measure.
    any_suite_ran = any(suite.status != "skipped" for suite in tests.suites)
    languages = frozenset([PYTHON] if any_suite_ran else [])
    omitted_paths: set[str] = set()
    for lines in job_lines:
        omitted_paths.update(lines.omitted)
    suites_with_coverage = carried_suites.union(name for name, _ in fully_measured_suites)
    return CoverageResults(
        Measurements(by_flag, languages, frozenset(omitted_paths), is_patch_only=is_patch_only),
        base,
        ran_every_test=tests.is_complete and suites_with_coverage.issuperset(context.policy.suites),
        ran_needed_tests=tests.is_complete,
        carried_suites=sorted(carried_suites),
        carried_flags=by_flag.keys() - measured_by_flag.keys(),
    )


def _reports_to_carry_forward(baseline: Baseline, fully_measured_suites: Collection[tuple[str, str]]) -> list[Report]:
    """Return the base's reports for the suites that the pull request did not run in full under the same flag."""
    reports = []
    for report in baseline.reports:
        if any((suite.name, suite.flag) not in fully_measured_suites for suite in report.suites):
            reports.append(report)
    return reports


def _merge_flags(
    first: Mapping[str, CoverageByPath], second: Mapping[str, CoverageByPath]
) -> dict[str, CoverageByPath]:
    merged = {}
    for flag in sorted(first.keys() | second.keys()):
        merged[flag] = merge_by_path(first.get(flag, {}).items(), second.get(flag, {}).items())
    return merged

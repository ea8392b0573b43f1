"""Merges the coverage that CI jobs reported. Coverage of the suites that did not run is carried over from the base."""

from checks.context import RunContext
from checks.core.coverage import merge_measurements
from checks.core.languages import PYTHON
from checks.steps.ci_results import CiResults
from checks.steps.coverage.measurements import Measured, from_lines
from checks.steps.coverage.summary import CoverageData, Figures
from checks.steps.tests.results import TestResults


def merge_ci_coverage(context: RunContext, tests: TestResults, ci: CiResults) -> CoverageData:
    job_lines = [report.lines for report in ci.counted_reports if report.lines]
    measured_flags = from_lines(job_lines, lambda path: path in context.project.files)
    whole_suites = {(suite.name, suite.flag) for suite in tests.suites if suite.whole and suite.flag}

    flags = dict(measured_flags)
    base = None
    carried_suites: set[str] = set()
    baseline = ci.find_baseline()
    if baseline:
        base_flags = from_lines([report.lines for report in baseline.reports if report.lines])
        base = Figures.of_run(baseline.commit, base_flags, context.project)
        carried_lines = []
        for report in baseline.reports:
            if any((suite.name, suite.flag) not in whole_suites for suite in report.suites):
                carried_suites.update(suite.name for suite in report.suites)
                if report.lines:
                    carried_lines.append(report.lines)
        unchanged_files = from_lines(carried_lines, lambda path: path not in baseline.changed_paths)
        flags = {}
        for flag in sorted(measured_flags | unchanged_files):
            parts = [measured_flags.get(flag, {}), unchanged_files.get(flag, {})]
            flags[flag] = merge_measurements(part.items() for part in parts)

    # A suite that ran and reported no lines covered nothing, which must not look as if there was nothing to measure.
    any_suite_ran = any(suite.status != "skipped" for suite in tests.suites)
    languages = frozenset([PYTHON] if any_suite_ran else [])
    omitted = frozenset(path for lines in job_lines for path in lines.omitted)
    accounted_suites = carried_suites.union(name for name, _ in whole_suites)
    return CoverageData(
        Measured(flags, languages, omitted),
        base,
        ran_every_test=tests.is_complete and accounted_suites.issuperset(context.policy.suites),
        ran_needed_tests=tests.is_complete,
        carried_suites=sorted(carried_suites),
        carried_flags=flags.keys() - measured_flags.keys(),
    )

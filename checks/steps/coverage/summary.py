"""Builds the coverage section of the report: patch coverage, project coverage, and the comparison with the base."""

from checks.context import RunContext
from checks.core.observation import Observation
from checks.core.report import BaseComparison, Coverage, FlagCoverage
from checks.steps.coverage.gates import component_coverage, review_gates, with_partials_as_hits
from checks.steps.coverage.patch_coverage import compute_patch_coverage, sum_counts
from checks.steps.coverage.policy import CoverageKeys
from checks.steps.coverage.project_coverage import ProjectCoverage
from checks.steps.coverage.results import CoverageResults
from checks.steps.coverage.review import review_coverage
from checks.steps.report_builder import ReportBuilder


def report_coverage(context: RunContext, results: CoverageResults, report: ReportBuilder) -> None:
    """Add the coverage section and its observations to `report`."""
    patch = compute_patch_coverage(context, results.measurements)
    head = None if results.measurements.is_patch_only else ProjectCoverage.of_head(context, results.measurements)
    comparison = _comparison_status(results, head)
    comparable_base = results.base if comparison == "comparable" else None

    flags = []
    for flag, file_patches in patch.files_by_flag.items():
        is_carried = flag in results.carried_flags
        project_coverage = results.base if results.base and is_carried else head
        flags.append(
            FlagCoverage(
                name=flag,
                patch=sum_counts(file_patches),
                project=project_coverage.flags[flag] if project_coverage else None,
                carried=is_carried,
                base=comparable_base.flags[flag] if comparable_base else None,
            )
        )

    report.coverage = Coverage(
        patch=sum_counts(patch.files),
        files=patch.files,
        threshold=CoverageKeys.of(context.policy).coverage.threshold,
        project=head.project if head and results.measurements.by_flag else None,
        base=comparable_base.project if comparable_base else None,
        base_commit=comparable_base.commit if comparable_base else None,
        comparison=comparison,
        flags=flags,
        components=component_coverage(context, patch.files, results.measurements),
        not_measured=patch.unmeasured_files,
        carried_suites=list(results.carried_suites),
    )
    if CoverageKeys.of(context.policy).coverage.partials_as_hits:
        report.coverage = with_partials_as_hits(report.coverage)
    report.observations += review_gates(context, report.coverage, results.ran_needed_tests, results.ran_every_test)
    report.observations += [Observation("coverage-stale", path=path) for path in patch.stale_paths]
    report.observations += review_coverage(report.coverage, results.ran_needed_tests)


def _comparison_status(results: CoverageResults, head: ProjectCoverage | None) -> BaseComparison:
    """Return whether the project coverage of the head can be compared with that of the base, or why it cannot."""
    if head is None:
        return "patch-only"
    if not results.ran_every_test:
        return "partial-run"
    if results.base is None:
        return "no-base"
    if results.base.flags.keys() != head.flags.keys():
        return "other-suites"
    return "comparable"

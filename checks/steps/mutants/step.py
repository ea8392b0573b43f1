"""The `mutants` step."""

from collections.abc import Sequence

from checks.context import RunContext
from checks.core.report import Finding, Mutants, Report
from checks.steps.ci_results import CiResults, copy_finding, findings_to_copy
from checks.steps.local_environment import LocalEnvironment
from checks.steps.mutants.experiment import MAX_SURVIVORS, MutantResults, run_mutants
from checks.steps.mutants.rules import RULES
from checks.steps.protocol import Step
from checks.steps.report_builder import ReportBuilder
from checks.steps.tests.results import TestResults


class MutantsStep(Step[MutantResults]):
    def collect(self, context: RunContext, local: LocalEnvironment) -> MutantResults | None:
        tests = context.results.get(TestResults)
        if tests is None:
            return None
        return run_mutants(context, local.variants, tests)

    def merge(self, context: RunContext, ci: CiResults) -> MutantResults | None:
        tests = context.results.get(TestResults)
        job_counts = [report.mutants for report in ci.counted_reports if report.mutants]
        if tests is None or tests.is_pending or not job_counts:
            return None
        survivors = _survivors_of_every_job(ci.counted_reports) if tests.is_complete else []
        # The jobs try the same mutants, so adding their counts would count a mutant several times.
        counts = Mutants(
            caught=max(job.caught for job in job_counts),
            survived=len(survivors),
            untried=max(job.untried for job in job_counts),
        )
        return MutantResults(counts, [copy_finding(context, finding) for finding in survivors[:MAX_SURVIVORS]])

    def judge(self, context: RunContext, data: MutantResults, report: ReportBuilder) -> None:
        report.mutants = data.counts
        report.observations += data.survivors


STEP = MutantsStep()


def _survivors_of_every_job(reports: Sequence[Report]) -> list[Finding]:
    """Return the mutants that no job caught. Each job ran one suite, and any one suite is enough to catch a mutant."""
    candidates = {}
    for report in reports:
        for finding in findings_to_copy(report, RULES):
            candidates[finding.path, finding.line] = finding
    survivors = []
    for mutant in candidates.values():
        if not any(_may_have_caught(report, mutant) for report in reports):
            survivors.append(mutant)
    return survivors


def _may_have_caught(report: Report, mutant: Finding) -> bool:
    """Return whether a job's tests ran the mutant's line and the job does not list the mutant as a survivor."""
    for finding in findings_to_copy(report, RULES):
        if (finding.path, finding.line) == (mutant.path, mutant.line):
            return False
    if report.lines is None:
        return False
    for coverage_by_path in report.lines.flags.values():
        if mutant.path in coverage_by_path and mutant.line in coverage_by_path[mutant.path].ran:
            return True
    return False

"""The `proof` step."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from checks.context import RunContext
from checks.core.report import Proof, Undoing
from checks.python.interpreter import Interpreter
from checks.steps.build.results import build_has_failed
from checks.steps.ci_results import CiResults
from checks.steps.local_environment import LocalEnvironment
from checks.steps.proof.evidence import strongest_first
from checks.steps.proof.experiment import run_without_change
from checks.steps.proof.judgement import judge_proof
from checks.steps.proof.source_under_test import SourceUnderTest
from checks.steps.protocol import Step
from checks.steps.report_builder import ReportBuilder
from checks.steps.tests.results import TestResults


@dataclass(frozen=True)
class ProofResults:
    proof: list[Proof] = field(default_factory=list)
    """The outcome of each compared test, with and without the change."""
    undoing: Undoing | None = None
    """A summary of the run without the change. It is set only if no test failed in that run."""
    interpreter: Interpreter | None = None
    """The Python that ran the tests on this machine, for the command that reproduces the result."""


class ProofStep(Step[ProofResults]):
    def collect(self, context: RunContext, local: LocalEnvironment) -> ProofResults | None:
        tests = context.results.get(TestResults)
        if tests is None or not context.policy.suites or build_has_failed(context):
            return None
        source = SourceUnderTest(context)
        if not source.files or not context.change.merge_base:
            return ProofResults()
        if tests.runs and not local.variants.may_run():
            return None
        if tests.stale_builds:
            obstacle = context.settings.say("obstacle.stale", path=tests.stale_builds[0].source)
            return ProofResults(undoing=Undoing(obstacle=obstacle))
        proof, undoing = run_without_change(source, local.variants, tests)
        return ProofResults(proof, undoing, local.interpreter)

    def merge(self, context: RunContext, ci: CiResults) -> ProofResults | None:
        tests = context.results.get(TestResults)
        reports = ci.counted_reports
        if (
            tests is None
            or not context.policy.suites
            or tests.is_pending
            or any("proof" not in report.steps for report in reports)
        ):
            return None
        compared_tests = []
        for report in reports:
            compared_tests += report.proof
        proof = strongest_first(compared_tests)
        # Each job ran one suite, so the change went unnoticed only if every job finished and none noticed it.
        if not tests.is_complete or any(test.evidence for test in proof):
            return ProofResults(proof)
        return ProofResults(proof, _merge_undoing([report.undoing for report in reports if report.undoing]))

    def judge(self, context: RunContext, data: ProofResults, report: ReportBuilder) -> None:
        report.proof = data.proof
        report.undoing = data.undoing
        # A CI job leaves this to the bot, which knows the title and the results of the other jobs.
        if not context.options.for_post:
            judge_proof(report, context, data.interpreter)


STEP = ProofStep()


def _merge_undoing(parts: Sequence[Undoing]) -> Undoing:
    """Add up the jobs' counts, and keep the suite and the files of the job in which the most tests passed."""
    if not parts:
        return Undoing()
    most_tests_first = sorted(parts, key=lambda part: -part.tests)
    obstacles = [part.obstacle for part in most_tests_first if part.obstacle]
    return Undoing(
        tests=sum(part.tests for part in parts),
        covered=any(part.covered for part in parts),
        files=most_tests_first[0].files,
        suite=most_tests_first[0].suite,
        obstacle=obstacles[0] if obstacles else None,
    )

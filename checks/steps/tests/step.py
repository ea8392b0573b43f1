"""The `tests` step, and `checks plan`, which shows what the step would run."""

import os

from checks.context import RunContext
from checks.core.observation import Observation
from checks.core.report import Report
from checks.selection.plan import plan_suites
from checks.steps.ci_results import CiResults
from checks.steps.local_environment import LocalEnvironment
from checks.steps.protocol import Step
from checks.steps.report_builder import ReportBuilder
from checks.steps.tests.observations import observe_absent_hardware, observe_run
from checks.steps.tests.placement import assign_hardware
from checks.steps.tests.policy_review import review_policy
from checks.steps.tests.results import TestResults
from checks.steps.tests.run_suites import run_suites
from checks.steps.tests.suite_result import planned_result
from checks.steps.tests.verify_results import verify_results

_MAX_STALE_BUILDS_SHOWN = 3


class TestsStep(Step[TestResults]):
    def collect(self, context: RunContext, local: LocalEnvironment) -> TestResults:
        return run_suites(context, plan_suites(context), local)

    def merge(self, context: RunContext, ci: CiResults) -> TestResults | None:
        if not ci.expects_reports:
            return None
        return verify_results(context, plan_suites(context), ci)

    def judge(self, context: RunContext, data: TestResults, report: ReportBuilder) -> None:
        _report_plan(context, data, report)
        for suite_run in data.runs:
            invocation = suite_run.invocation
            report.observations += observe_run(invocation.name, suite_run.result, invocation.suite.timeout)
            never_runs_whole = invocation.suite.isolate or (context.options.shard and context.options.for_post)
            if never_runs_whole and suite_run.result.ignored_cov_threshold:
                report.observations.append(Observation("tests-cov-ignored", {"suite": invocation.name}))
        report.observations += data.ci_observations
        report.observations += observe_absent_hardware(data.suites)
        for stale in data.stale_builds[:_MAX_STALE_BUILDS_SHOWN]:
            binary = str(stale.binary).removeprefix(f"{context.project.top}{os.sep}")
            report.observations.append(Observation("tests-stale-build", {"product": binary}, path=stale.source))


STEP = TestsStep()


def plan_only(context: RunContext) -> Report:
    """Return a report of the suites that would run, without running them."""
    plan = plan_suites(context)
    results = TestResults.for_plan(plan, context.settings.say)
    results.suites = [planned_result(context, placement) for placement in assign_hardware(context, plan.selected)]
    report = ReportBuilder.for_context(context)
    _report_plan(context, results, report)
    return report.build()


def _report_plan(context: RunContext, results: TestResults, report: ReportBuilder) -> None:
    """Add what `checks plan` and a full run both show: the suites, and the gaps and mistakes in the policy."""
    report.suites = results.suites
    report.suites_left_out = results.suites_left_out
    report.observations += [Observation("tests-unassigned", path=path) for path in results.plan.unassigned]
    report.observations += review_policy(context.policy, context.project)

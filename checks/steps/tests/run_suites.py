"""Runs the selected suites on this machine, one after another, so that the verdict is the one plain pytest gives.

A *traced* run is one whose coverage `checks` measures. A suite normally runs once, traced. Where tracing could
change the outcome, an untraced run gives the verdict and a traced run gives only the coverage.
"""

from dataclasses import dataclass, replace
from pathlib import Path

from checks.context import RunContext
from checks.core.messages import Message
from checks.core.temporary import temporary_folder
from checks.python.project import Project
from checks.runner.invocation import PytestInvocation, TestFilter
from checks.runner.per_test_coverage import PerTestCoverage, read_per_test_coverage
from checks.runner.progress import announce_result, suite_progress
from checks.runner.pytest_result import PytestResult
from checks.runner.recorded_run import read_traces
from checks.runner.run_pytest import run_pytest
from checks.runner.tracer import SuiteTraces, inspect_interpreter
from checks.runner.variants import SuiteRun
from checks.selection.history import TestHistory
from checks.selection.shards import narrow_to_shard, store_durations
from checks.selection.suites import SuiteChoice, SuitePlan
from checks.steps.build.results import build_has_failed
from checks.steps.local_environment import LocalEnvironment
from checks.steps.tests.failures import examine_failures
from checks.steps.tests.placement import SuitePlacement, assign_hardware
from checks.steps.tests.policy import TestsKeys
from checks.steps.tests.results import TestResults
from checks.steps.tests.stale_builds import StaleBuild, find_stale_builds
from checks.steps.tests.suite_result import finished_result, planned_result
from checks.steps.tests.traced_lines import lines_to_trace, needs_whole_project

# A test file that holds one of these texts probably checks whether coverage is being measured. The change tracer shows
# only in the environment, which makes coverage.py measure the tests' child processes.
_SIGNS_OF_ENVIRONMENT_CHECK = ("COVERAGE_",)
_SIGNS_OF_COVERAGE_PY_CHECK = ("gettrace", "Coverage.current", '"coverage" in', "'coverage' in")


def run_suites(context: RunContext, plan: SuitePlan, local: LocalEnvironment) -> TestResults:
    placements = assign_hardware(context, plan.selected, local.interpreter, context.options.device)
    results = TestResults.for_plan(plan, context.settings.say)
    options = context.options
    results.omits_needed_suites = bool((options.suite_names and plan.left_out) or options.pytest_args or options.shard)
    if options.shard:
        placements = [
            replace(item, choice=narrow_to_shard(item.choice, options.shard, context.project)) for item in placements
        ]
    if build_has_failed(context):
        reason = Message("build.not-built")
        placements = [replace(item, device=None, choice=replace(item.choice, reason=reason)) for item in placements]
    if any(placement.device for placement in placements):
        results.traces = _prepare_tracing(context, plan, local)
        if _experiments_may_follow(context):
            local.deferred_work.append(local.variants.prepare)

    # A test that fails is also tried on the base, unless the user skipped proof and the policy does not need to know.
    tries_base = "proof" not in context.options.skip or TestsKeys.of(context.policy).tolerate_base_failures
    runner = _SuiteRunner(context, local, results.traces, tries_base)
    for placement in placements:
        if not placement.device:
            results.suites.append(planned_result(context, placement).model_copy(update={"status": "skipped"}))
            continue
        flag = _coverage_flag(context, placement, placement.device)
        suite_run = runner.run(placement, flag)
        if placement.choice.files and not options.shard and _no_test_ran(suite_run.result):
            # The files that `--at-risk` selected hold no test that runs here, so the whole suite runs instead.
            whole_suite = SuiteChoice(placement.choice.name, placement.choice.reason)
            placement = replace(placement, choice=whole_suite)
            suite_run = runner.run(placement, flag)
        results.runs.append(suite_run)
        results.suites.append(finished_result(context, placement, suite_run, flag if results.traces else None))
        announce_result(results.suites[-1], context.settings.say)

    if results.runs:
        results.stale_builds = _stale_builds(context, results.runs)
    if options.store_durations:
        complete_runs = [run.result for run in results.runs if run.result.complete]
        store_durations(context.project, dict(item for run in complete_runs for item in run.seconds_by_file.items()))
    return results


@dataclass(frozen=True)
class _SuiteRunner:
    context: RunContext
    local: LocalEnvironment
    traces: SuiteTraces | None
    """Collects what coverage.py records in every suite. None if coverage is skipped."""
    tries_failures_on_base: bool

    def run(self, placement: SuitePlacement, flag: str) -> SuiteRun:
        """Run one suite, save its log and examine its failures. Its coverage is recorded under `flag`."""
        invocation = self._invocation(placement)
        if self.traces:
            suite_run, verdict_is_traced = self._run_with_coverage(invocation, self.traces, flag)
            tracer = self.traces.tracer if verdict_is_traced else None
        else:
            suite_run = self._run_untraced(invocation)
            tracer = None
        self.context.cache.write(f"logs/{invocation.name}.log", suite_run.result.log)
        variants = self.local.variants
        variants.scratch.reread_working_tree()  # the copy may have been made while the tests were writing files
        suite_run = examine_failures(suite_run, self.context, tracer, variants if self.tries_failures_on_base else None)
        if self.traces and self.traces.tracer.uses_change_tracer and _lacks_some_coverage(suite_run):
            traces = replace(self.traces, tracer=replace(self.traces.tracer, prefers_coverage_py=True))
            measured = self._run_traced(replace(invocation, enforce_cov_fail_under=False), traces, flag)
            return replace(suite_run, per_test_coverage=measured.per_test_coverage)
        return suite_run

    def _invocation(self, placement: SuitePlacement) -> PytestInvocation:
        choice = placement.choice
        suite = self.context.policy.suites[choice.name]
        keys = TestsKeys.of(self.context.policy)
        env = dict(suite.env)
        if suite.hardware:
            env["CHECKS_DEVICE"] = placement.device or ""
            env["CHECKS_CARDS"] = str(placement.cards)
        return PytestInvocation(
            interpreter=self.local.interpreter,
            name=choice.name,
            suite=suite,
            env=env,
            test_filter=TestFilter(choice.files_to_run, deselected=choice.deselected),
            watched_sources=self.context.changed_modules,
            enforce_cov_fail_under=choice.files_to_run is None and not self.context.options.pytest_args,
            keep_going=bool(keys.quarantine) or keys.tolerate_base_failures,
            roots_added_by_pytest=self.context.pytest_import_path,
        )

    def _run_with_coverage(self, invocation: PytestInvocation, traces: SuiteTraces, flag: str) -> tuple[SuiteRun, bool]:
        """Return the run that gives the verdict, with the per-test coverage added, and whether that run was traced."""
        traced = self._run_traced(invocation, traces, flag)
        if traced.result.needs_untraced_run:
            # pytest-cov has a threshold to enforce, and Python allows only one trace function at a time.
            untraced = self._run_untraced(invocation)
            if untraced.result.ending != "finished":
                return untraced, False
            traced = self._run_traced(replace(invocation, enforce_cov_fail_under=False), traces, flag)
        elif traced.result.skipped and _tests_may_notice_tracer(self.context.project, traced.per_test_coverage):
            # A test may have skipped itself because of the tracer, whereas plain pytest would run it.
            untraced = self._run_untraced(invocation)
        else:
            return traced, True
        return replace(untraced, per_test_coverage=traced.per_test_coverage), False

    def _run_untraced(self, invocation: PytestInvocation) -> SuiteRun:
        say = self.context.settings.say
        with temporary_folder() as run_folder, suite_progress(invocation.name, say) as show_progress:
            return SuiteRun(
                invocation, run_pytest(invocation, run_folder, None, show_progress, self.local.do_deferred_work)
            )

    def _run_traced(self, invocation: PytestInvocation, traces: SuiteTraces, flag: str) -> SuiteRun:
        """Run with coverage, and add the lines that ran to `traces`. Update the test history too, if possible."""
        is_whole_project = traces.tracer.traced_lines is None
        say = self.context.settings.say
        with temporary_folder() as run_folder, suite_progress(invocation.name, say) as show_progress:
            result = run_pytest(invocation, run_folder, traces.tracer, show_progress, self.local.do_deferred_work)
            trace_by_file = traces.flags.setdefault(flag, {})
            for file, trace in read_traces(run_folder):
                trace_by_file[file] = trace_by_file[file].merged(trace) if file in trace_by_file else trace
            per_test_coverage = read_per_test_coverage(run_folder, self.context.project, is_whole_project)

        # A suite that uses hardware may run other code on another machine, so its history would mislead.
        is_representative = result.complete and not result.shadowed_imports and not invocation.suite.hardware
        is_representative = is_representative and not (self.context.options.pytest_args or self.context.options.shard)
        if is_representative and is_whole_project and not per_test_coverage.recorded_nothing:
            TestHistory(self.context).record(invocation.name, result, per_test_coverage)
        return SuiteRun(invocation, result, per_test_coverage)


def _prepare_tracing(context: RunContext, plan: SuitePlan, local: LocalEnvironment) -> SuiteTraces | None:
    """Check that the project's Python has the packages that the run needs. Return None if coverage is skipped."""
    sources = None
    traced_lines = None
    if "coverage" not in context.options.skip:
        sources = context.python_source_files
        if not needs_whole_project(context, plan):
            traced_lines = lines_to_trace(context)
            sources = [path for path in sources if path in traced_lines]

    has_pytest, tracer = inspect_interpreter(local.inspector, sources)
    if not has_pytest:
        raise local.interpreter.missing_package_error("pytest")
    if sources is None:
        return None
    if tracer is None:
        raise local.interpreter.missing_package_error("coverage.py 7 or later", ", or pass `--skip coverage`")
    return SuiteTraces(replace(tracer, traced_lines=traced_lines))


def _experiments_may_follow(context: RunContext) -> bool:
    return bool(context.changed_modules) and not {"proof", "mutants"}.issubset(context.options.skip)


def _coverage_flag(context: RunContext, placement: SuitePlacement, device: str) -> str:
    """Return the name under which the report shows a suite's coverage, such as `CPU` or `GPU`."""
    suite_flag = context.policy.suites[placement.choice.name].flag
    # A suite that fell back to the CPU must not be shown under the flag of the hardware that it did not get.
    if suite_flag and not placement.absent_hardware:
        return suite_flag
    return context.policy.device(device).flag or device.upper()


def _lacks_some_coverage(suite_run: SuiteRun) -> bool:
    """Return whether the change tracer kept some code from running, or could not observe it."""
    coverage = suite_run.per_test_coverage
    was_unobserved = coverage is not None and coverage.needs_coverage_py and suite_run.result.ending == "finished"
    return was_unobserved or bool(suite_run.result.broken_by_tracer)


def _no_test_ran(result: PytestResult) -> bool:
    return result.ending == "finished" and not (result.passed or result.failures or result.tolerated)


def _tests_may_notice_tracer(project: Project, coverage: PerTestCoverage | None) -> bool:
    signs: tuple[str, ...] = _SIGNS_OF_ENVIRONMENT_CHECK
    if coverage is None or coverage.used_coverage_py:
        signs += _SIGNS_OF_COVERAGE_PY_CHECK
    for path in project.files:
        if path.endswith(".py") and project.is_test(path):
            source = project.source(path)
            if any(sign in source for sign in signs):
                return True
    return False


def _stale_builds(context: RunContext, suite_runs: list[SuiteRun]) -> list[StaleBuild]:
    extension_modules: dict[str, Path] = {}
    for suite_run in suite_runs:
        extension_modules.update(suite_run.result.extension_modules)
    return find_stale_builds(context.change.paths, extension_modules, context.project, context.repository)

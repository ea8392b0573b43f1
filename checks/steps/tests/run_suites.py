"""Runs the selected suites on this machine, one after another."""

from dataclasses import replace
from pathlib import Path

from checks.context import RunContext
from checks.core.report import SuiteResult
from checks.core.temporary import temporary_folder
from checks.python.interpreter import Interpreter
from checks.python.project import Project
from checks.runner.coverage_data import read_traces
from checks.runner.invocation import PytestInvocation, TestFilter
from checks.runner.per_test_coverage import read_per_test_coverage
from checks.runner.progress import suite_progress
from checks.runner.pytest_result import PytestResult
from checks.runner.tracer import DATA_FILE, SuiteTraces, probe_interpreter
from checks.runner.variants import SuiteRun, VariantRunner
from checks.selection.history import TestHistory
from checks.selection.suites import SuiteChoice, SuitePlan
from checks.steps.local_environment import LocalEnvironment
from checks.steps.tests.failures import examine_failures
from checks.steps.tests.placement import SuitePlacement, assign_hardware, planned_result
from checks.steps.tests.policy import TestsKeys
from checks.steps.tests.results import TestResults
from checks.steps.tests.review import status
from checks.steps.tests.stale_builds import find_stale_builds

_SIGNS_OF_TRACER_CHECK = ("gettrace", "COVERAGE_", "Coverage.current", '"coverage" in', "'coverage' in")


def run_suites(context: RunContext, plan: SuitePlan, local: LocalEnvironment) -> TestResults:
    placements = assign_hardware(context, plan.selected, local.interpreter, context.options.device)
    results = TestResults.for_plan(plan, context.settings.say)
    results.omits_needed_suites = bool(context.options.suite_names and plan.left_out)
    if any(placement.device for placement in placements):
        results.traces = _prepare_tracing(context, local)

    # A test that fails is also tried on the base, unless the user skipped proof and the policy does not need to know.
    tries_base = "proof" not in context.options.skip or TestsKeys.of(context.policy).tolerate_base_failures
    variants = local.variants if tries_base else None
    for placement in placements:
        if not placement.device:
            results.suites.append(planned_result(context, placement).model_copy(update={"status": "skipped"}))
            continue
        flag = _flag(context, placement, placement.device)
        run = _run_suite(_invocation(context, placement, local.interpreter), context, results.traces, flag, variants)
        if placement.choice.files and _no_test_ran(run.result):
            # The selected files held no test that runs here, which says nothing about the change.
            placement = replace(placement, choice=SuiteChoice(placement.choice.name, placement.choice.reason))
            run = _run_suite(
                _invocation(context, placement, local.interpreter), context, results.traces, flag, variants
            )
        results.runs.append(run)
        results.suites.append(_result(context, placement, run, flag if results.traces else None))

    if results.runs:
        extensions: dict[str, Path] = {}
        for run in results.runs:
            extensions.update(run.result.extensions)
        results.stale_builds = find_stale_builds(context.change.paths, extensions, context.project, context.repository)
    return results


def _prepare_tracing(context: RunContext, local: LocalEnvironment) -> SuiteTraces | None:
    """Check that the project's Python has the packages that the run needs. Return None if coverage is skipped."""
    sources = None if "coverage" in context.options.skip else context.python_source_files
    has_pytest, tracer = probe_interpreter(local.inspector, sources)
    if not has_pytest:
        raise local.interpreter.missing_package_error("pytest")
    if sources is not None and tracer is None:
        raise local.interpreter.missing_package_error("coverage.py 7 or later", ", or pass `--skip coverage`")
    return SuiteTraces(tracer) if tracer else None


def _no_test_ran(result: PytestResult) -> bool:
    return result.ending == "finished" and not (result.passed or result.failures or result.tolerated)


def _invocation(context: RunContext, placed: SuitePlacement, interpreter: Interpreter) -> PytestInvocation:
    choice, policy = placed.choice, context.policy
    suite, keys = policy.suites[choice.name], TestsKeys.of(policy)
    hardware = {"CHECKS_DEVICE": placed.device or "", "CHECKS_CARDS": str(placed.cards)} if suite.hardware else {}
    return PytestInvocation(
        interpreter,
        choice.name,
        suite,
        suite.env | hardware,
        TestFilter(choice.files, deselected=choice.deselected),
        context.changed_modules,
        enforce_cov_fail_under=choice.files is None,
        keep_going=bool(keys.quarantine) or keys.tolerate_base_failures,
        left_to_pytest=context.pytest_import_path,
    )


def _flag(context: RunContext, placed: SuitePlacement, device: str) -> str:
    """Coverage made on a CPU must never be shown under the flag of the hardware that was absent."""
    policy = context.policy
    own = None if placed.absent else policy.suites[placed.choice.name].flag
    return own or policy.device(device).flag or device.upper()


def _result(context: RunContext, placed: SuitePlacement, suite_run: SuiteRun, flag: str | None) -> SuiteResult:
    run = suite_run.result
    failed = [failure.test for failure in run.failures]
    all_failures = (*run.failures, *run.tolerated)
    again = list(dict.fromkeys([*failed, *run.unfinished_tests]))
    return SuiteResult.model_validate(
        dict(planned_result(context, placed))
        | {"status": status(run), "failed": failed, "passed": run.passed, "skipped": run.skipped}
        | {"flaky": [failure.test for failure in all_failures if failure.passed_on_retry]}
        | {"failed_on_base": [failure.test for failure in all_failures if failure.on_base]}
        | {"tolerated": [failure.test for failure in run.tolerated], "deselected": run.deselected}
        | {"seconds": round(run.seconds, 2), "device": placed.device, "flag": flag}
        | {"rerun": suite_run.invocation.rerun_command(again) if status(run) in ("failed", "error") else None}
    )


def _run_suite(
    invocation: PytestInvocation,
    context: RunContext,
    traced: SuiteTraces | None,
    flag: str,
    variants: VariantRunner | None,
) -> SuiteRun:
    suite_run = _invoke(invocation, context, traced, flag)
    tracer = traced.tracer if traced else None
    if suite_run.result.needs_untraced_run:
        # Python has one tracer at a time. The run with pytest-cov gives the verdict, and a second gives our coverage.
        suite_run, tracer = _invoke(invocation, context, None, flag), None
        if suite_run.result.ending == "finished":
            measured = _invoke(replace(invocation, enforce_cov_fail_under=False), context, traced, flag)
            suite_run = replace(suite_run, per_test_coverage=measured.per_test_coverage)
    elif traced and suite_run.result.skipped and _looks_for_a_tracer(context.project):
        # A test that skips itself under a tracer runs under plain pytest, so a run without one gives the verdict.
        suite_run, tracer = (
            replace(_invoke(invocation, context, None, flag), per_test_coverage=suite_run.per_test_coverage),
            None,
        )
    context.cache.write(f"logs/{invocation.name}.log", suite_run.result.log)
    return examine_failures(suite_run, context, tracer, variants)


def _looks_for_a_tracer(project: Project) -> bool:
    test_sources = (project.source(path) for path in project.files if path.endswith(".py") and project.is_test(path))
    return any(sign in source for source in test_sources for sign in _SIGNS_OF_TRACER_CHECK)


def _invoke(invocation: PytestInvocation, context: RunContext, traced: SuiteTraces | None, flag: str) -> SuiteRun:
    with (
        temporary_folder() as folder,
        suite_progress(invocation.name, context.settings.say) as show,
    ):
        run = invocation.run(folder, traced.tracer if traced else None, show)
        if not traced:
            return SuiteRun(invocation, run)
        traces = traced.flags.setdefault(flag, {})
        for path, trace in read_traces(folder, DATA_FILE):
            traces[path] = traces[path].merged(trace) if path in traces else trace
        reach = read_per_test_coverage(folder, DATA_FILE, context.project)
    if run.complete and reach.lines and not run.shadowed_imports and not invocation.suite.hardware:
        TestHistory(context).record(invocation.name, run, reach)
    return SuiteRun(invocation, run, reach)

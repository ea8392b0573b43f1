"""The `tests` step: runs the chosen suites, one after another."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from checks.model.finding import Observation
from checks.model.project import Project
from checks.model.report import SuiteResult
from checks.report.progress import suite_progress
from checks.rules.suites import review_hardware, review_run, status
from checks.sources.build_products import StaleBuild, find_stale_builds
from checks.sources.coverage.coverage_data import read_folder
from checks.sources.reach import read_reach
from checks.sources.temporary import temporary_folder
from checks.steps.draft import Draft
from checks.steps.failures import examine_failures
from checks.steps.plan import Placed, planned
from checks.steps.testmap import Maps
from checks.steps.variants import Ran, VariantRunner
from checks.steps.work import Work
from checks.testing.inspector import Inspector
from checks.testing.interpreter import Interpreter
from checks.testing.runner import Invocation, Pick
from checks.testing.selection import Choice
from checks.testing.tracing import DATA_FILE, Traced, probe

MAX_STALE_BUILDS_SHOWN = 3
_SIGNS_OF_TRACER_CHECK = ("gettrace", "COVERAGE_", "Coverage.current", '"coverage" in', "'coverage' in")


@dataclass
class Tested:
    suites: list[Ran] = field(default_factory=list)
    traced: Traced | None = None
    stale_builds: list[StaleBuild] = field(default_factory=list)


def run_suites(
    draft: Draft,
    work: Work,
    suites: Sequence[Placed],
    inspector: Inspector,
    sources: Sequence[str] | None,
    variants: VariantRunner | None,
) -> Tested:
    """Measures `sources`, unless that is None. With `variants`, a test that fails is also tried on the base."""
    draft.steps.append("tests")
    tested, say, interpreter = Tested(), work.settings.say, inspector.interpreter
    if any(placed.device for placed in suites):
        has_pytest, tracer = probe(inspector, sources)
        if not has_pytest:
            raise interpreter.lacks("pytest")
        if sources is not None and tracer is None:
            raise interpreter.lacks("coverage.py 7 or later", ", or pass `--skip coverage`")
        tested.traced = Traced(tracer) if tracer else None
    for placed in suites:
        if not placed.device:
            draft.suites.append(planned(work, placed).model_copy(update={"status": "skipped"}))
            continue
        flag = _flag(work, placed, placed.device)
        ran = _run_suite(_invocation(work, placed, interpreter), work, tested.traced, flag, variants)
        nothing_ran = ran.run.ending == "finished" and not (ran.run.passed or ran.run.failures or ran.run.tolerated)
        if placed.choice.files and nothing_ran:
            # The chosen files held nothing that runs here, which says nothing about the change.
            placed = replace(placed, choice=Choice(placed.choice.name, placed.choice.reason))
            ran = _run_suite(_invocation(work, placed, interpreter), work, tested.traced, flag, variants)
        tested.suites.append(ran)
        draft.observations += review_run(placed.choice.name, ran.run, ran.invocation.suite.timeout, say)
        draft.suites.append(_result(work, placed, ran, flag if tested.traced else None))
    draft.observations += review_hardware(draft.suites, say)
    if tested.suites:
        imported = {module: file for ran in tested.suites for module, file in ran.run.extensions.items()}
        tested.stale_builds = find_stale_builds(work.change.paths, imported, work.project, work.repository)
    for stale in tested.stale_builds[:MAX_STALE_BUILDS_SHOWN]:
        product = str(stale.product).removeprefix(f"{work.project.top}{os.sep}")
        draft.observations.append(Observation("tests-stale-build", {"product": product}, path=stale.source))
    return tested


def _invocation(work: Work, placed: Placed, interpreter: Interpreter) -> Invocation:
    choice, policy = placed.choice, work.settings.policy
    suite = policy.suites[choice.name]
    hardware = {"CHECKS_DEVICE": placed.device or "", "CHECKS_CARDS": str(placed.cards)} if suite.hardware else {}
    return Invocation(
        interpreter,
        choice.name,
        suite,
        suite.env | hardware,
        Pick(choice.files, spared=choice.spared),
        work.changed_modules,
        enforce_cov_fail_under=choice.files is None,
        keep_going=bool(policy.quarantine) or policy.tolerate_base_failures,
        left_to_pytest=work.pytest_import_path,
    )


def _flag(work: Work, placed: Placed, device: str) -> str:
    """Coverage made on a CPU must never be shown under the flag of the hardware that was absent."""
    policy = work.settings.policy
    own = None if placed.absent else policy.suites[placed.choice.name].flag
    return own or policy.device(device).flag or device.upper()


def _result(work: Work, placed: Placed, ran: Ran, flag: str | None) -> SuiteResult:
    run = ran.run
    failed = [failure.test for failure in run.failures]
    all_failures = (*run.failures, *run.tolerated)
    again = list(dict.fromkeys([*failed, *run.running]))
    return SuiteResult.model_validate(
        dict(planned(work, placed))
        | {"status": status(run), "failed": failed, "passed": run.passed, "skipped": run.skipped}
        | {"flaky": [failure.test for failure in all_failures if failure.passed_on_retry]}
        | {"failed_on_base": [failure.test for failure in all_failures if failure.on_base]}
        | {"tolerated": [failure.test for failure in run.tolerated], "deselected": run.deselected}
        | {"seconds": round(run.seconds, 2), "device": placed.device, "flag": flag}
        | {"rerun": ran.invocation.rerun_command(again) if status(run) in ("failed", "error") else None}
    )


def _run_suite(
    invocation: Invocation, work: Work, traced: Traced | None, flag: str, variants: VariantRunner | None
) -> Ran:
    ran = _invoke(invocation, work, traced, flag)
    tracer = traced.tracer if traced else None
    if ran.run.needs_untraced_run:
        # Python has one tracer at a time. The run with pytest-cov gives the verdict, and a second gives our coverage.
        ran, tracer = _invoke(invocation, work, None, flag), None
        if ran.run.ending == "finished":
            measured = _invoke(replace(invocation, enforce_cov_fail_under=False), work, traced, flag)
            ran = replace(ran, reach=measured.reach)
    elif traced and ran.run.skipped and _looks_for_a_tracer(work.project):
        # A test that skips itself under a tracer runs under plain pytest, so a run without one gives the verdict.
        ran, tracer = replace(_invoke(invocation, work, None, flag), reach=ran.reach), None
    work.cache.write(f"logs/{invocation.name}.log", ran.run.log)
    return examine_failures(ran, work, tracer, variants)


def _looks_for_a_tracer(project: Project) -> bool:
    test_sources = (project.source(path) for path in project.files if path.endswith(".py") and project.is_test(path))
    return any(sign in source for source in test_sources for sign in _SIGNS_OF_TRACER_CHECK)


def _invoke(invocation: Invocation, work: Work, traced: Traced | None, flag: str) -> Ran:
    with (
        temporary_folder() as folder,
        suite_progress(invocation.name, work.settings.say) as show,
    ):
        run = invocation.run(folder, traced.tracer if traced else None, show)
        if not traced:
            return Ran(invocation, run)
        traces = traced.flags.setdefault(flag, {})
        for path, trace in read_folder(folder, DATA_FILE):
            traces[path] = traces[path].merged(trace) if path in traces else trace
        reach = read_reach(folder, DATA_FILE, work.project)
    if run.complete and reach.lines and not run.strangers and not invocation.suite.hardware:
        Maps(work).record(invocation.name, run, reach)
    return Ran(invocation, run, reach)

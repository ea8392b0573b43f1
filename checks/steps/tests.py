"""The `tests` step: runs the chosen suites, one after another."""

import re
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from checks.model.report import SuiteResult
from checks.model.suite_run import Failure
from checks.model.words import Words
from checks.report.progress import repeat_progress, suite_progress
from checks.rules.suites import review_hardware, review_run, status
from checks.sources.coverage.coverage_data import read_folder
from checks.sources.reach import read_reach
from checks.steps.draft import Draft
from checks.steps.plan import Placed, planned
from checks.steps.testmap import Maps
from checks.steps.trials import Ran, Trials
from checks.steps.work import Work
from checks.testing.inspector import Inspector
from checks.testing.interpreter import Interpreter
from checks.testing.runner import Invocation, Pick
from checks.testing.selection import Choice
from checks.testing.tracing import DATA_FILE, Traced, probe

_MOST_RETRIED = 50  # so many failures are no accident


@dataclass
class Tested:
    suites: list[Ran] = field(default_factory=list)
    traced: Traced | None = None


def run_suites(
    draft: Draft,
    work: Work,
    suites: Sequence[Placed],
    inspector: Inspector,
    sources: Sequence[str] | None,
    trials: Trials | None,
) -> Tested:
    """Measures `sources`, unless that is None. With `trials`, a test that fails is also tried on the base."""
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
        ran = _invoke(_invocation(work, placed, interpreter), work, tested.traced, flag)
        if (
            placed.choice.files is not None
            and ran.run.ending == "finished"
            and not (ran.run.passed or ran.run.failures)
        ):
            # The chosen files held nothing that runs here, which says nothing about the change.
            placed = replace(placed, choice=Choice(placed.choice.name, placed.choice.reason))
            ran = _invoke(_invocation(work, placed, interpreter), work, tested.traced, flag)
        ran = _tried_on_base(_retried(ran, say), work, trials)
        tested.suites.append(ran)
        draft.observations += review_run(placed.choice.name, ran.run, ran.invocation.suite.timeout, say)
        draft.suites.append(_result(work, placed, ran, flag if tested.traced else None))
    draft.observations += review_hardware(draft.suites, say)
    return tested


def _invocation(work: Work, placed: Placed, interpreter: Interpreter) -> Invocation:
    choice = placed.choice
    suite = work.settings.policy.suites[choice.name]
    hardware = {"CHECKS_DEVICE": placed.device or "", "CHECKS_CARDS": str(placed.cards)} if suite.hardware else {}
    pick = Pick(choice.files, spared=choice.spared, first=choice.first)
    return Invocation(interpreter, choice.name, suite, suite.env | hardware, pick, work.changed_modules)


def _flag(work: Work, placed: Placed, device: str) -> str:
    """Coverage made on a CPU must never be shown under the flag of the hardware that was absent."""
    policy = work.settings.policy
    own = None if placed.absent else policy.suites[placed.choice.name].flag
    return own or policy.device(device).flag or device.upper()


def _result(work: Work, placed: Placed, ran: Ran, flag: str | None) -> SuiteResult:
    run = ran.run
    failed = [failure.test for failure in run.failures]
    again = list(dict.fromkeys([*failed, *run.running]))
    return SuiteResult.model_validate(
        dict(planned(work, placed))
        | {"status": status(run), "failed": failed, "passed": run.passed, "skipped": run.skipped}
        | {"flaky": [failure.test for failure in run.flaky]}
        | {"seconds": round(run.seconds, 2), "device": placed.device, "flag": flag}
        | {"rerun": ran.invocation.rerun_command(again) if status(run) in ("failed", "error") else None}
    )


def _invoke(invocation: Invocation, work: Work, traced: Traced | None, flag: str) -> Ran:
    with (
        tempfile.TemporaryDirectory(prefix="checks-") as folder,
        suite_progress(invocation.name, work.settings.say) as show,
    ):
        run = invocation.run(Path(folder), traced.tracer if traced else None, show)
        work.cache.write(f"logs/{invocation.name}.log", run.log)
        if not traced:
            return Ran(invocation, run)
        traces = traced.flags.setdefault(flag, {})
        for path, trace in read_folder(Path(folder), DATA_FILE):
            traces[path] = traces[path].merged(trace) if path in traces else trace
        reach = read_reach(Path(folder), DATA_FILE, work.project)
    if run.complete and reach.lines and not run.strangers and not invocation.suite.hardware:
        Maps(work).record(invocation.name, run, reach)
    return Ran(invocation, run, reach)


def _retried(ran: Ran, say: Words) -> Ran:
    """A flaky test passes alone, and also among the same tests as before: one may leave state that fails another.

    Where pytest stopped at the failure, as with `-x`, a pass now would say nothing of the tests after it.
    """
    run = ran.run
    tests = [failure.test for failure in run.failures if not failure.collecting]
    if not run.complete or not 0 < len(tests) <= _MOST_RETRIED:
        return ran
    suite = ran.invocation.suite.model_copy(update={"timeout": ran.patience})
    flaky = run.failures
    for pick in (Pick.of(tests), ran.invocation.pick):
        with (
            tempfile.TemporaryDirectory(prefix="checks-") as folder,
            repeat_progress(ran.invocation.name, "again", say) as show,
        ):
            again = replace(ran.invocation, suite=suite, pick=pick).run(Path(folder), None, show)
        if not (flaky := tuple(failure for failure in flaky if again.outcomes.get(failure.test) == "passed")):
            return ran
    outcomes = {**run.outcomes, **{failure.test: "passed" for failure in flaky}}
    failures = tuple(failure for failure in run.failures if failure not in flaky)
    return replace(
        ran, run=replace(run, failures=failures, flaky=flaky, outcomes=outcomes, passed=run.passed + len(flaky))
    )


def _tried_on_base(ran: Ran, work: Work, trials: Trials | None) -> Ran:
    tests = [failure.test for failure in ran.run.failures if not failure.collecting][:_MOST_RETRIED]
    if not tests or not trials or not work.change.merge_base:
        return ran
    base = trials.run(ran, trials.scratch.undone(work.change.files), Pick.of(tests), ran.patience)
    # The same error, lest the copy itself be what it fails on.
    known = set() if base.strangers else {(failure.test, _gist(failure)) for failure in base.failures}
    failures = tuple(replace(each, on_base=(each.test, _gist(each)) in known) for each in ran.run.failures)
    return replace(ran, run=replace(ran.run, failures=failures))


def _gist(failure: Failure) -> str:
    return re.sub(r"0x[0-9a-f]+|\S*[/\\]\S*", "", failure.message)

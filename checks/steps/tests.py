"""The `tests` step: runs the chosen suites, one after another."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from checks.model.coverage import Trace
from checks.model.report import SuiteResult
from checks.model.suite_run import SuiteRun
from checks.report.progress import suite_progress
from checks.rules.suites import review_hardware, review_run, status
from checks.sources.coverage.coverage_data import read_folder
from checks.steps.draft import Draft
from checks.steps.plan import Placed, planned
from checks.steps.work import Work
from checks.testing.interpreter import Interpreter
from checks.testing.runner import Invocation
from checks.testing.tracing import DATA_FILE, Tracer, probe


@dataclass
class Traced:
    """What coverage.py saw the suites do: for each flag, a trace of each file by its absolute path."""

    tracer: Tracer
    flags: dict[str, dict[str, Trace]] = field(default_factory=dict)


def run_suites(
    draft: Draft, work: Work, suites: Sequence[Placed], interpreter: Interpreter, sources: Sequence[str] | None
) -> Traced | None:
    """Measures `sources`, unless that is None."""
    draft.steps.append("tests")
    traced = None
    if any(placed.device for placed in suites):
        has_pytest, tracer = probe(interpreter, sources)
        if not has_pytest:
            raise interpreter.lacks("pytest")
        if sources is not None and tracer is None:
            raise interpreter.lacks("coverage.py 7 or later", ", or pass `--skip coverage`")
        traced = Traced(tracer) if tracer else None
    for placed in suites:
        if placed.device:
            draft.suites.append(_run(draft, work, placed, placed.device, interpreter, traced))
        else:
            draft.suites.append(planned(work, placed).model_copy(update={"status": "skipped"}))
    draft.observations += review_hardware(draft.suites, work.settings.say)
    return traced


def _run(
    draft: Draft, work: Work, placed: Placed, device: str, interpreter: Interpreter, traced: Traced | None
) -> SuiteResult:
    name, say = placed.choice.name, work.settings.say
    suite = work.settings.policy.suites[name]
    # Coverage made on a CPU must never be shown under the flag of the hardware that was absent.
    flag = (None if placed.absent else suite.flag) or work.settings.policy.device(device).flag or device.upper()
    env = {**suite.env, "CHECKS_DEVICE": device, "CHECKS_CARDS": str(placed.cards)} if suite.hardware else suite.env
    invocation = Invocation(interpreter, name, suite, env, placed.choice.files, work.changed_modules)
    run = _invoke(invocation, work, traced, flag)
    if invocation.only is not None and run.ending == "finished" and not (run.passed or run.failures):
        # The chosen files held nothing that runs here, which says nothing about the change.
        placed = replace(placed, choice=replace(placed.choice, files=None))
        run = _invoke(replace(invocation, only=None), work, traced, flag)
    draft.observations += review_run(name, run, suite.timeout, say)
    failed = [failure.test for failure in run.failures]
    again = list(dict.fromkeys([*failed, *run.running]))
    return SuiteResult.model_validate(
        dict(planned(work, placed))
        | {"status": status(run), "failed": failed, "passed": run.passed, "skipped": run.skipped}
        | {"seconds": round(run.seconds, 2), "device": device, "flag": flag if traced else None}
        | {"rerun": invocation.rerun_command(again) if status(run) in ("failed", "error") else None}
    )


def _invoke(invocation: Invocation, work: Work, traced: Traced | None, flag: str) -> SuiteRun:
    with (
        tempfile.TemporaryDirectory(prefix="checks-") as folder,
        suite_progress(invocation.name, work.settings.say) as show,
    ):
        run = invocation.run(
            Path(folder),
            traced.tracer if traced else None,
            lambda tally: show(tally.finished, tally.collected, len(tally.failures), next(iter(tally.running), "")),
        )
        work.cache.write(f"logs/{invocation.name}.log", run.log)
        if traced:
            traces = traced.flags.setdefault(flag, {})
            for path, trace in read_folder(Path(folder), DATA_FILE):
                traces[path] = traces[path].merged(trace) if path in traces else trace
    return run

"""What a suite's run means: its status, and what the author has to know."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from checks.model.finding import Observation
from checks.model.report import SuiteResult, SuiteStatus
from checks.model.suite_run import Failure, SuiteRun
from checks.model.words import Words

_MOST_PLACES = 20  # the suite's `failed` list has every test


def status(run: SuiteRun) -> SuiteStatus:
    if run.ending != "finished" or run.strangers:
        return "error"
    if any(not failure.collecting for failure in run.failures):
        return "failed"
    if run.failures or not (run.passed or run.skipped):
        return "error"
    return "passed" if run.passed else "skipped"


def review_hardware(suites: Sequence[SuiteResult], say: Words) -> Iterator[Observation]:
    on_cpu = defaultdict(list)
    for suite in suites:
        if suite.absent_hardware and suite.device:
            on_cpu[suite.absent_hardware.upper()].append(suite.name)
        elif suite.absent_hardware:
            yield Observation("tests-hardware", {"suite": suite.name, "label": suite.absent_hardware.upper()})
    for label, names in on_cpu.items():
        yield Observation("tests-fallback", {"suites": say.some(names), "label": label})


def review_run(name: str, run: SuiteRun, timeout: float, say: Words) -> Iterator[Observation]:
    """Tests that fail at the same line, such as the rows of one parametrised test, make one observation."""
    places: dict[tuple[object, ...], list[Failure]] = defaultdict(list)
    for failure in (*run.failures, *run.flaky):
        places[failure.collecting, failure.path, failure.line, failure.on_base, failure in run.flaky].append(failure)
    for first, *others in list(places.values())[:_MOST_PLACES]:
        tests = [failure.test.removeprefix(f"{first.path}::") for failure in (first, *others)]  # the place is shown
        facts = {"suite": name, "tests": say.some(tests, 1), "error": first.message}
        rule = "tests-collection" if first.collecting else "tests-flaky" if first in run.flaky else "tests-failed"
        yield Observation(rule, facts, "on-base" if first.on_base else "message", first.path, first.line, first.detail)

    for stranger in run.strangers:
        yield Observation("tests-foreign", {"suite": name, "copy": stranger.copy}, path=stranger.path)

    path, line = run.place or (None, None)
    facts = {"suite": name, "tests": say.some(run.running), "seconds": f"{timeout:g}", "exit": run.exit}
    case = "in-test" if run.running else "message"
    if run.ending == "timeout":
        yield Observation("tests-timeout", facts, case, path, line, run.output)
    elif run.ending == "crash":
        yield Observation("tests-crash", facts, case, path, line, run.output)
    elif run.ending == "stopped":
        yield Observation("tests-crash", facts, "in-test" if run.running else "stopped", path, line, run.output)
    elif run.ending == "refused":
        yield Observation("tests-crash", {**facts, "error": run.complaint}, "refused", detail=run.output)
    elif not (run.failures or run.passed):
        rule = "tests-skipped" if run.skipped else "tests-none"
        yield Observation(rule, {"suite": name, "count": run.skipped, "reason": run.skip_reason}, detail=run.output)

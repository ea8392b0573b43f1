"""What a suite's run means: its status, and what the author has to know."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from checks.model.finding import Observation
from checks.model.paths import join
from checks.model.policy import Policy
from checks.model.report import SuiteResult, SuiteStatus
from checks.model.suite_run import Failure, SuiteRun
from checks.model.words import Words

_MOST_PLACES = 20  # the suite's `failed` list has every test
_COLLECTION_ERRORS = {
    "fix-name": ("import file mismatch", "ImportPathMismatchError"),
    "fix-settings": (
        *("configuration option", "PytestUnknownMarkWarning", "PytestConfigWarning", "UsageError", "pytest_plugins"),
        "ImproperlyConfigured",
    ),
    "fix-import": ("ImportError", "ModuleNotFoundError", "SyntaxError", "IndentationError", "TabError"),
}


def status(run: SuiteRun) -> SuiteStatus:
    if run.ending != "finished" or run.strangers:
        return "error"
    if run.cov_failure or any(not failure.collecting for failure in run.failures):
        return "failed"
    if run.failures:
        return "error"
    if run.passed or run.tolerated or run.deselected:
        return "passed"
    return "skipped" if run.skipped else "error"


def is_quarantined(test: str, policy: Policy, root: str) -> bool:
    """Whether the policy's `quarantine` names the test, or its function, class or file."""
    for entry in policy.quarantine:
        path, separator, name = entry.partition("::")
        node_id = join(root, path.replace("\\", "/")) + separator + name
        if test == node_id or test.startswith((f"{node_id}::", f"{node_id}[")):
            return True
    return False


def review_hardware(suites: Sequence[SuiteResult], say: Words) -> Iterator[Observation]:
    on_cpu = defaultdict(list)
    for suite in suites:
        if suite.absent_hardware and suite.device:
            on_cpu[suite.absent_hardware.upper()].append(suite.name)
        elif suite.absent_hardware:
            yield Observation("tests-hardware", {"suite": suite.name, "label": suite.absent_hardware.upper()})
    for label, names in on_cpu.items():
        yield Observation("tests-fallback", {"suites": say.some(names), "label": label})


def _review_failures(name: str, run: SuiteRun, say: Words) -> Iterator[Observation]:
    """Tests that fail at the same line, such as the cases of one parametrized test, make one observation."""
    groups: dict[tuple[str, str, str | None, int | None], list[Failure]] = defaultdict(list)
    for failure in run.failures:
        groups[*_rule_and_case(failure), failure.path, failure.line].append(failure)
    for failure in run.tolerated:
        case = "quarantined" if failure.quarantined else "on-base"
        groups["tests-tolerated", case, failure.path, failure.line].append(failure)
    for (rule, case, path, line), failures in list(groups.items())[:_MOST_PLACES]:
        tests = [failure.test.removeprefix(f"{path}::") for failure in failures]  # the finding shows the file
        facts = {"suite": name, "tests": say.some(tests, 1), "error": failures[0].message}
        fix = collection_fix(failures[0].message) if failures[0].collecting else None
        yield Observation(rule, facts, case, path, line, failures[0].detail, fix=fix)


def collection_fix(error: str) -> str:
    """Returns the key of the advice that fits a collection error."""
    for key, signs in _COLLECTION_ERRORS.items():
        if any(sign in error for sign in signs):
            return f"tests-collection.{key}"
    return "tests-collection.fix"


def _rule_and_case(failure: Failure) -> tuple[str, str]:
    if failure.collecting:
        return "tests-collection", "message"
    if failure.passed_on_retry:
        return "tests-flaky", "message"
    return "tests-failed", "on-base" if failure.on_base else "message"


def review_run(name: str, run: SuiteRun, timeout: float, say: Words) -> Iterator[Observation]:
    yield from _review_failures(name, run, say)
    if run.cov_failure:
        cov_facts = {"suite": name, "error": run.cov_failure}
        yield Observation("tests-failed", cov_facts, "cov", detail=run.output, fix="tests-failed.fix-cov")
    if run.broken_by_tracer:
        yield Observation("tests-untraced", {"tests": say.some(run.broken_by_tracer)})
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
    elif not (run.failures or run.passed or run.tolerated or run.deselected):
        rule = "tests-skipped" if run.skipped else "tests-none"
        yield Observation(rule, {"suite": name, "count": run.skipped, "reason": run.skip_reason}, detail=run.output)

"""What a suite's run means: its status, and what the author has to know."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from checks.core.messages import NameList
from checks.core.observation import Observation
from checks.core.paths import join_paths
from checks.core.policy import Policy
from checks.core.report import SuiteResult, SuiteStatus
from checks.runner.pytest_result import PytestResult, TestFailure
from checks.steps.tests.policy import TestsKeys

_MOST_PLACES = 20  # the suite's `failed` list has every test
_COLLECTION_ERRORS = {
    "fix-name": ("import file mismatch", "ImportPathMismatchError"),
    "fix-settings": (
        *("configuration option", "PytestUnknownMarkWarning", "PytestConfigWarning", "UsageError", "pytest_plugins"),
        "ImproperlyConfigured",
    ),
    "fix-import": ("ImportError", "ModuleNotFoundError", "SyntaxError", "IndentationError", "TabError"),
}


def status(run: PytestResult) -> SuiteStatus:
    if run.ending != "finished" or run.shadowed_imports:
        return "error"
    if run.cov_failure or any(not failure.is_collection_error for failure in run.failures):
        return "failed"
    if run.failures:
        return "error"
    if run.passed or run.tolerated or run.deselected:
        return "passed"
    return "skipped" if run.skipped else "error"


def is_quarantined(test: str, policy: Policy, root: str) -> bool:
    """Whether the policy's `quarantine` names the test, or its function, class or file."""
    for entry in TestsKeys.of(policy).quarantine:
        path, separator, name = entry.partition("::")
        node_id = join_paths(root, path.replace("\\", "/")) + separator + name
        if test == node_id or test.startswith((f"{node_id}::", f"{node_id}[")):
            return True
    return False


def review_hardware(suites: Sequence[SuiteResult]) -> Iterator[Observation]:
    on_cpu = defaultdict(list)
    for suite in suites:
        if suite.absent_hardware and suite.device:
            on_cpu[suite.absent_hardware.upper()].append(suite.name)
        elif suite.absent_hardware:
            yield Observation("tests-hardware", {"suite": suite.name, "label": suite.absent_hardware.upper()})
    for label, names in on_cpu.items():
        yield Observation("tests-fallback", {"suites": NameList(names), "label": label})


def _review_failures(name: str, run: PytestResult) -> Iterator[Observation]:
    """Tests that fail at the same line, such as the cases of one parametrized test, make one observation."""
    groups: dict[tuple[str, str, str | None, int | None], list[TestFailure]] = defaultdict(list)
    for failure in run.failures:
        groups[*_rule_and_case(failure), failure.path, failure.line].append(failure)
    for failure in run.tolerated:
        case = "quarantined" if failure.quarantined else "on-base"
        groups["tests-tolerated", case, failure.path, failure.line].append(failure)
    for (rule, case, path, line), failures in list(groups.items())[:_MOST_PLACES]:
        tests = [failure.test.removeprefix(f"{path}::") for failure in failures]  # the finding shows the file
        facts = {"suite": name, "tests": NameList(tests, 1), "error": failures[0].message}
        fix = collection_fix(failures[0].message) if failures[0].is_collection_error else None
        yield Observation(rule, facts, case, path, line, failures[0].detail, fix=fix)


def collection_fix(error: str) -> str:
    """Returns the key of the advice that fits a collection error."""
    for key, signs in _COLLECTION_ERRORS.items():
        if any(sign in error for sign in signs):
            return f"tests-collection.{key}"
    return "tests-collection.fix"


def _rule_and_case(failure: TestFailure) -> tuple[str, str]:
    if failure.is_collection_error:
        return "tests-collection", "message"
    if failure.passed_on_retry:
        return "tests-flaky", "message"
    return "tests-failed", "on-base" if failure.on_base else "message"


def review_run(name: str, run: PytestResult, timeout: float) -> Iterator[Observation]:
    yield from _review_failures(name, run)
    if run.cov_failure:
        cov_facts = {"suite": name, "error": run.cov_failure}
        yield Observation("tests-failed", cov_facts, "cov", detail=run.output, fix="tests-failed.fix-cov")
    if run.broken_by_tracer:
        yield Observation("tests-untraced", {"tests": NameList(run.broken_by_tracer)})
    for stranger in run.shadowed_imports:
        yield Observation("tests-foreign", {"suite": name, "copy": stranger.copy}, path=stranger.path)

    path, line = run.location or (None, None)
    facts = {"suite": name, "tests": NameList(run.unfinished_tests), "seconds": f"{timeout:g}", "exit": run.exit}
    case = "in-test" if run.unfinished_tests else "message"
    if run.ending == "timeout":
        yield Observation("tests-timeout", facts, case, path, line, run.output)
    elif run.ending == "crash":
        yield Observation("tests-crash", facts, case, path, line, run.output)
    elif run.ending == "stopped":
        yield Observation(
            "tests-crash", facts, "in-test" if run.unfinished_tests else "stopped", path, line, run.output
        )
    elif run.ending == "refused":
        yield Observation("tests-crash", {**facts, "error": run.usage_error}, "refused", detail=run.output)
    elif not (run.failures or run.passed or run.tolerated or run.deselected):
        rule = "tests-skipped" if run.skipped else "tests-none"
        yield Observation(rule, {"suite": name, "count": run.skipped, "reason": run.skip_reason}, detail=run.output)

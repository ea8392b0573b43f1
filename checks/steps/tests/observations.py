"""Turns the result of a pytest run into the observations of the `tests-*` rules."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from checks.core.messages import NameList
from checks.core.observation import Observation
from checks.core.report import SuiteResult
from checks.runner.pytest_result import PytestResult, TestFailure

_MAX_FAILURE_OBSERVATIONS = 20  # for one suite; the report's `failed` list still names every test
# The key of each piece of advice for a collection error, with the texts in an error message that call for it.
_COLLECTION_ADVICE = {
    "tests-collection.fix-name": ("import file mismatch", "ImportPathMismatchError"),
    "tests-collection.fix-settings": (
        "configuration option",
        "PytestUnknownMarkWarning",
        "PytestConfigWarning",
        "UsageError",
        "pytest_plugins",
        "ImproperlyConfigured",
    ),
    "tests-collection.fix-import": (
        "ImportError",
        "ModuleNotFoundError",
        "SyntaxError",
        "IndentationError",
        "TabError",
    ),
}


class _FailureGroup(NamedTuple):
    """What the failures that share one observation have in common."""

    rule: str
    case: str
    path: str | None
    line: int | None


def observe_run(suite_name: str, result: PytestResult, timeout: float) -> Iterator[Observation]:
    """Yield everything that the author needs to know about one run. `timeout` is the suite's limit in seconds."""
    yield from _observe_failures(suite_name, result)
    if result.cov_failure:
        facts = {"suite": suite_name, "error": result.cov_failure}
        yield Observation("tests-failed", facts, case="cov", detail=result.output, fix="tests-failed.fix-cov")
    if result.broken_by_tracer:
        yield Observation("tests-untraced", {"tests": NameList(result.broken_by_tracer)})
    for shadowed in result.shadowed_imports:
        yield Observation("tests-foreign", {"suite": suite_name, "copy": shadowed.copy}, path=shadowed.path)

    if result.ending != "finished":
        yield _observe_abnormal_ending(suite_name, result, timeout)
    elif not (result.failures or result.passed or result.tolerated or result.deselected):
        yield _observe_empty_run(suite_name, result)


def observe_absent_hardware(suites: Sequence[SuiteResult]) -> Iterator[Observation]:
    """Yield an observation for each suite that could not run, and one for each device that the CPU stood in for."""
    fallback_suites_by_label = defaultdict(list)
    for suite in suites:
        if not suite.absent_hardware:
            continue
        label = suite.absent_hardware.upper()
        if suite.device:
            fallback_suites_by_label[label].append(suite.name)
        else:
            yield Observation("tests-hardware", {"suite": suite.name, "label": label})
    for label, suite_names in fallback_suites_by_label.items():
        yield Observation("tests-fallback", {"suites": NameList(suite_names), "label": label})


def collection_advice_key(error_message: str) -> str:
    """Return the key of the advice that fits a collection error."""
    for key, telltale_texts in _COLLECTION_ADVICE.items():
        if any(text in error_message for text in telltale_texts):
            return key
    return "tests-collection.fix"


def _observe_failures(suite_name: str, result: PytestResult) -> Iterator[Observation]:
    """Yield one observation for all the tests that fail at one line, such as the cases of a parametrized test."""
    groups: dict[_FailureGroup, list[TestFailure]] = defaultdict(list)
    for failure in result.failures:
        rule, case = _rule_and_case(failure)
        groups[_FailureGroup(rule, case, failure.path, failure.line)].append(failure)
    for failure in result.tolerated:
        case = "quarantined" if failure.quarantined else "on-base"
        groups[_FailureGroup("tests-tolerated", case, failure.path, failure.line)].append(failure)

    for group, failures in list(groups.items())[:_MAX_FAILURE_OBSERVATIONS]:
        first = failures[0]
        names = [_short_name(failure) for failure in failures]
        yield Observation(
            group.rule,
            {"suite": suite_name, "tests": NameList(names, limit=1), "error": first.message},
            case=group.case,
            path=group.path,
            line=group.line,
            detail=first.detail,
            fix=collection_advice_key(first.message) if first.is_collection_error else None,
        )


def _rule_and_case(failure: TestFailure) -> tuple[str, str]:
    if failure.is_collection_error:
        return "tests-collection", "message"
    if failure.passed_on_retry:
        return "tests-flaky", "message"
    if failure.on_base:
        return "tests-failed", "on-base"
    return "tests-failed", "message"


def _short_name(failure: TestFailure) -> str:
    """Return the ID of the failed test, without its file if the finding is already shown at that file."""
    if failure.test.path == failure.path and failure.test.name:
        return failure.test.name
    return failure.test


def _observe_abnormal_ending(suite_name: str, result: PytestResult, timeout: float) -> Observation:
    facts = {
        "suite": suite_name,
        "tests": NameList(result.unfinished_tests),
        "seconds": f"{timeout:g}",
        "exit": result.exit_status,
    }
    if result.ending == "refused":
        return Observation("tests-crash", {**facts, "error": result.usage_error}, case="refused", detail=result.output)

    rule = "tests-timeout" if result.ending == "timeout" else "tests-crash"
    if result.unfinished_tests:
        case = "in-test"
    elif result.ending == "stopped":
        case = "stopped"
    else:
        case = "message"
    path, line = result.location or (None, None)
    return Observation(rule, facts, case=case, path=path, line=line, detail=result.output)


def _observe_empty_run(suite_name: str, result: PytestResult) -> Observation:
    rule = "tests-skipped" if result.skipped else "tests-none"
    facts = {"suite": suite_name, "count": result.skipped, "reason": result.skip_reason}
    return Observation(rule, facts, detail=result.output)

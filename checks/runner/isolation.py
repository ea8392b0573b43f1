"""Runs each test file of a suite in a pytest process of its own, and joins the results."""

import time
from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from checks.core.test_id import TestId
from checks.runner.invocation import PytestInvocation, TestFilter
from checks.runner.pytest_result import PytestResult


def run_files_apart(invocation: PytestInvocation, run: Callable[[PytestInvocation], PytestResult]) -> PytestResult:
    """A crash ends only the process of one file. The suite's time limit applies to all the processes together."""
    deadline = time.monotonic() + invocation.suite.timeout
    results = []
    for test_filter in _filters(invocation):
        one_file = replace(invocation, test_filter=test_filter, enforce_cov_fail_under=False)
        result = run(one_file.with_timeout(deadline - time.monotonic()))
        results.append(result)
        has_failed = result.ending != "finished" or result.failures
        if result.ending in ("timeout", "refused") or (has_failed and test_filter.fail_fast):
            break
    joined = _joined(results) if results else PytestResult("finished", "exit 0", seconds=0, complete=True)

    wanted = invocation.test_filter
    if wanted.files is None or wanted.only is not None:
        return joined
    # The other files were never collected, so each counts as one test that did not run.
    other_files = set(invocation.interpreter.project.suite_files[invocation.name]).difference(wanted.files)
    return replace(joined, deselected=len(other_files))


def _filters(invocation: PytestInvocation) -> Iterator[TestFilter]:
    project, wanted = invocation.interpreter.project, invocation.test_filter
    if wanted.only is not None:
        for path in dict.fromkeys(test.path for test in wanted.only):
            yield TestFilter.of([test for test in wanted.only if test.path == path], wanted.fail_fast)
        return

    suite_files = project.suite_files[invocation.name]
    for path in suite_files if wanted.files is None else wanted.files:
        yield TestFilter.of([path])
    # pytest may find tests in files that are not named like tests, such as doctests. Those share one more process.
    targets = [TestId(target).path for target in project.suite_targets[invocation.name]]
    if not targets or not set(targets).issubset(suite_files):
        yield TestFilter(files=(), collects_other_files=False)


def _joined(results: Sequence[PytestResult]) -> PytestResult:
    """The first process that did not end normally says how the run ended."""
    failures = {failure.test: failure for result in results for failure in result.failures}
    shadowed_imports = [shadowed for result in results for shadowed in result.shadowed_imports]
    return replace(
        next((result for result in results if result.ending != "finished"), results[-1]),
        seconds=sum(result.seconds for result in results),
        complete=all(result.complete for result in results),
        passed=sum(result.passed for result in results),
        skipped=sum(result.skipped for result in results),
        skip_reason=next((result.skip_reason for result in results if result.skip_reason), ""),
        outcomes={test: outcome for result in results for test, outcome in result.outcomes.items()},
        failures=tuple(failures.values()),
        unfinished_tests=tuple(test for result in results for test in result.unfinished_tests),
        log="\n".join(result.log for result in results),
        shadowed_imports=tuple(dict.fromkeys(shadowed_imports)),
        extension_modules=dict(ChainMap(*(dict(result.extension_modules) for result in results))),
        seconds_by_file=_seconds_by_file(results),
    )


def _seconds_by_file(results: Sequence[PytestResult]) -> dict[str, float]:
    """A file that had a process to itself also costs the time to start that process."""
    seconds = {}
    for result in results:
        for path, own_seconds in result.seconds_by_file.items():
            seconds[path] = result.seconds if len(result.seconds_by_file) == 1 else own_seconds
    return seconds

"""Runs tests on the base, which is a copy with the change's source reverted, and compares them with the head."""

import os
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from checks.core.messages import Message
from checks.core.report import Evidence, Outcome, Proof
from checks.core.test_id import TestId
from checks.runner.invocation import MAX_TESTS_WITHOUT_XDIST, TestFilter
from checks.runner.pytest_result import PytestResult, TestFailure
from checks.runner.tracer import Tracer
from checks.runner.variants import SuiteRun, VariantRunner
from checks.steps.proof.evidence import classify_failure
from checks.steps.proof.source_under_test import SourceUnderTest

_MAX_CONFIRMED_FAILURES = 100
# On their second run on the base, tests count as hung after this multiple of their time on the head, plus a margin.
_TIMEOUT_FACTOR = 3
_TIMEOUT_MARGIN_SECONDS = 5


@dataclass(frozen=True)
class FileInSuite:
    suite: str
    path: str


class BaseComparison:
    """Accumulates the results of running tests on the base, over one or more calls of `compare`."""

    def __init__(self, source: SourceUnderTest, variants: VariantRunner, tracer: Tracer | None) -> None:
        self._source = source
        self._variants = variants
        self._tracer = tracer
        self._base_contents = variants.scratch.base_contents(source.files)

        self.proofs: list[Proof] = []
        self.passed_on_both: Counter[FileInSuite] = Counter()
        """For each test file, the number of tests that pass with and without the change."""
        self.obstacle: Message | None = None
        """The first reason why a run on the base was inconclusive."""

    @property
    def change_was_noticed(self) -> bool:
        return any(proof.evidence for proof in self.proofs)

    def compare(self, suite_run: SuiteRun, functions: Sequence[str], always_report: Collection[str] = ()) -> None:
        """Run the given test functions on the base, and record how each of their tests ended there.

        A test that passes on both sides gets a `Proof` only if its function is in `always_report`.
        """
        if not functions:
            return
        base_result = self._run_on_base(suite_run, functions)
        if base_result.shadowed_imports:
            self._record_obstacle(Message("obstacle.foreign", copy=base_result.shadowed_imports[0].copy))
            return

        tests = _tests_of_functions(suite_run.result, set(functions))
        head = _TestOutcomes(suite_run.result)
        base = _TestOutcomes(base_result)
        failed_only_on_base = [test for test in tests if head.outcome(test) == "passed" and base.did_fail(test)]
        to_confirm = failed_only_on_base[:_MAX_CONFIRMED_FAILURES]
        confirmed = self._confirm_failures(suite_run, to_confirm, forked=base_result.was_forked)
        if not failed_only_on_base and not base_result.complete:
            self._record_obstacle(Message("obstacle.stopped", error=base_result.usage_error))
        self._check_for_unknown_tests(base_result, suite_run, tests)

        for test in tests:
            head_outcome = head.outcome(test)
            base_outcome = base.outcome(test)
            if head_outcome is None or base_outcome is None:
                continue
            if head_outcome == base_outcome == "passed":
                self.passed_on_both[FileInSuite(suite_run.invocation.name, test.path)] += 1
            if test.function in always_report or test in confirmed or head_outcome != "passed":
                failure = base.failure(test)
                proof = Proof(
                    test=test,
                    base=base_outcome,
                    head=head_outcome,
                    evidence=self._classify(failure) if test in confirmed else None,
                    message=self._with_relative_paths(failure.message) if failure else None,
                )
                self.proofs.append(proof)

    def _run_on_base(self, suite_run: SuiteRun, functions: Sequence[str]) -> PytestResult:
        arguments = (suite_run, self._base_contents, TestFilter.of(functions), suite_run.experiment_timeout)
        if len(functions) <= MAX_TESTS_WITHOUT_XDIST:
            result = self._variants.run_forked(*arguments, self._tracer)
            # That no test notices a change may block it, so that result must come from a new process.
            if not result.was_forked or result.first_failed_function:
                return result
        return self._variants.run(*arguments, self._tracer)

    def _confirm_failures(self, suite_run: SuiteRun, tests: Sequence[TestId], forked: bool) -> set[TestId]:
        """Return the tests that pass in the same copy with the change, and then fail again without it.

        This rules out the tests that fail only because they run in a copy, and those that are flaky. These runs are
        `forked` if the first was, so that the change is all that differs between them.
        """
        if not tests:
            return set()
        run = self._variants.run_forked if forked else self._variants.run
        with_change = run(suite_run, {}, TestFilter.of(tests), suite_run.experiment_timeout)
        passing = [test for test in tests if with_change.outcomes.get(test) == "passed"]
        if not passing:
            self._record_obstacle(Message("obstacle.copy", test=tests[0]))
            return set()

        timeout = min(suite_run.experiment_timeout, _TIMEOUT_FACTOR * with_change.seconds + _TIMEOUT_MARGIN_SECONDS)
        without_change = run(suite_run, self._base_contents, TestFilter.of(passing), timeout)
        outcomes = _TestOutcomes(without_change)
        confirmed = {test for test in passing if outcomes.did_fail(test)}
        if not confirmed:
            self._record_obstacle(Message("obstacle.flaky", test=passing[0]))
        return confirmed

    def _check_for_unknown_tests(self, base_result: PytestResult, suite_run: SuiteRun, tests: Sequence[TestId]) -> None:
        """Record an obstacle if the head lacks the ID of a failed test, as when the source supplies parameters."""
        known_tests: set[str] = set(tests)
        known_tests.update(failure.test for failure in suite_run.result.tolerated)
        for failure in base_result.failures:
            if not failure.is_collection_error and failure.test not in known_tests:
                self._record_obstacle(Message("obstacle.unmatched", test=failure.test))

    def _classify(self, failure: TestFailure | None) -> Evidence:
        if failure is None:
            return "hang"  # the test started and never finished
        # If the source itself misses a name, that is the bug. If the test misses it, the test uses new code.
        raised_in_test = failure.path is not None and self._source.context.project.is_test(failure.path)
        return classify_failure(failure, self._source.new_names if raised_in_test else ())

    def _with_relative_paths(self, message: str) -> str:
        """Remove the copy's temporary folder from a message. It is gone by the time that anyone reads the report."""
        return message.replace(f"{self._variants.scratch.top}{os.sep}", "")

    def _record_obstacle(self, obstacle: Message) -> None:
        if self.obstacle is None:
            self.obstacle = obstacle


def _tests_of_functions(result: PytestResult, functions: Collection[str]) -> list[TestId]:
    """Return the tests that a run had for the given test functions, with one for each set of parameters."""
    tests = [TestId(test) for test in result.outcomes]
    tests += [TestId(failure.test) for failure in result.failures]
    return [test for test in tests if test.function in functions]


class _TestOutcomes:
    """Looks up how each test ended in one run of pytest."""

    def __init__(self, result: PytestResult) -> None:
        self._result = result
        self._failures: dict[str, TestFailure] = {failure.test: failure for failure in result.failures}
        conftest_failures = [failure for failure in result.failures if failure.test.endswith("conftest.py")]
        self._conftest_failure = conftest_failures[0] if conftest_failures else None

    def failure(self, test: TestId) -> TestFailure | None:
        """Return the test's own failure, or else the error that kept its file or a `conftest.py` from loading."""
        return self._failures.get(test) or self._failures.get(test.path) or self._conftest_failure

    def outcome(self, test: TestId) -> Outcome | None:
        """Return None if the test was skipped or did not run. As in pytest, `error` is a failure outside the test."""
        if self._result.outcomes.get(test) == "passed":
            return "passed"
        failure = self.failure(test)
        if failure:
            return "failed" if failure.in_call else "error"
        return "failed" if test in self._result.unfinished_tests else None

    def did_fail(self, test: TestId) -> bool:
        return self.outcome(test) in ("failed", "error")

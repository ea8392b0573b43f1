"""Runs a new test as the user would: with plain code in a new pytest, on each of the two versions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from checks.core.test_id import TestId
from checks.runner.invocation import MAX_TESTS_WITHOUT_XDIST, PytestInvocation, TestFilter
from checks.runner.pytest_result import PytestResult
from checks.runner.variants import FileContents, SuiteRun, VariantRunner
from checks.steps.compare.secrets import environment_without_secrets
from checks.steps.compare.writing.new_tests import NewTest

_TIMEOUT_SECONDS = 60
_MAX_LATER_TESTS = MAX_TESTS_WITHOUT_XDIST - 1  # they have to run in one process with the new test
_MAX_SECONDS_OF_LATER_TEST = 0.2
_ENVIRONMENT = {"PYTHONHASHSEED": "9"}  # the search has used other seeds


@dataclass(frozen=True)
class TestVerifier:
    __test__ = False  # pytest must not collect this class when a test module imports it

    runner: VariantRunner
    invocation: PytestInvocation
    runs: Sequence[SuiteRun]
    """The runs on the working tree, which say what the other tests are and how long they take."""

    def tells_apart(
        self, test: NewTest, test_files: Mapping[str, str], passing: FileContents, failing: FileContents
    ) -> bool:
        """Return whether the test passes with the edits `passing`, breaks no other test, and fails with `failing`."""
        result = self._run([test.test_id, *self._later_tests(test)], test_files, passing)
        failed = {failure.test.function for failure in result.failures}
        has_passed = any(passed.function == test.test_id for passed in result.passed_among(result.outcomes))
        if not has_passed or test.test_id in failed or not result.complete or result.shadowed_imports:
            return False
        # A test that fails without the new test too, as one that needs the network does, was not broken by it.
        if failed and failed != {failure.test.function for failure in self._run(sorted(failed), {}, passing).failures}:
            return False
        return self.fails(test, test_files, failing)

    def fails(self, test: NewTest, test_files: Mapping[str, str], edits: FileContents) -> bool:
        return any(failure.in_call for failure in self._run([test.test_id], test_files, edits).failures)

    def _later_tests(self, test: NewTest) -> list[TestId]:
        """Return the quick ones among the tests that follow the host in its file. They may meet its leftovers."""
        for run in self.runs:
            if run.invocation.name == self.invocation.name and test.host.test in run.test_functions:
                durations = run.per_test_coverage.seconds if run.per_test_coverage else {}
                following = run.test_functions[run.test_functions.index(test.host.test) + 1 :]
                same_file = [other for other in following if other.path == test.test_id.path]
                quick = [other for other in same_file if durations.get(other, 0) < _MAX_SECONDS_OF_LATER_TEST]
                return quick[:_MAX_LATER_TESTS]
        return []

    def _run(self, tests: Sequence[TestId], test_files: Mapping[str, str], edits: FileContents) -> PytestResult:
        env = {**environment_without_secrets("hidden"), **self.invocation.env, **_ENVIRONMENT}
        invocation = replace(self.invocation, env=env)
        contents = {path: text.encode() for path, text in test_files.items()}
        return self.runner.run_invocation(invocation, {**edits, **contents}, TestFilter.of(tests), _TIMEOUT_SECONDS)

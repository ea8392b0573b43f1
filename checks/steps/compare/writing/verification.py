"""Runs a new test as the user would: with plain code in a new pytest, on each of the two versions."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from checks.runner.invocation import PytestInvocation, TestFilter
from checks.runner.pytest_result import PytestResult
from checks.runner.variants import FileContents, VariantRunner
from checks.steps.compare.writing.new_tests import NewTest

_TIMEOUT_SECONDS = 60
_ENVIRONMENT = {"PYTHONHASHSEED": "9"}  # the search has used other seeds


@dataclass(frozen=True)
class TestVerifier:
    __test__ = False  # pytest must not collect this class when a test module imports it

    runner: VariantRunner
    invocation: PytestInvocation

    def tells_apart(
        self, test: NewTest, test_files: Mapping[str, str], passing: FileContents, failing: FileContents
    ) -> bool:
        """Return whether the test passes with the edits `passing`, and fails in its own body with `failing`."""
        result = self._run(test, test_files, passing)
        if not (result.complete and result.passed) or result.failures or result.shadowed_imports:
            return False
        return self.fails(test, test_files, failing)

    def fails(self, test: NewTest, test_files: Mapping[str, str], edits: FileContents) -> bool:
        return any(failure.in_call for failure in self._run(test, test_files, edits).failures)

    def _run(self, test: NewTest, test_files: Mapping[str, str], edits: FileContents) -> PytestResult:
        invocation = replace(self.invocation, env={**self.invocation.env, **_ENVIRONMENT})
        contents = {path: text.encode() for path, text in test_files.items()}
        return self.runner.run_invocation(
            invocation, {**edits, **contents}, TestFilter.of([test.test_id]), _TIMEOUT_SECONDS
        )

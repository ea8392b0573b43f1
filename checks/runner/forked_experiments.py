"""Runs one suite's experiments in a fork server, for as long as that gives the results that new processes would give.

Wherever there is doubt, `run` returns None, and the caller runs the experiment in a new process instead.
"""

import sys
import tempfile
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from checks.core.test_id import TestId
from checks.git.scratch_copy import ScratchCopy, Snapshot
from checks.runner.fork_server import ForkServerClient, ForkServerFailed
from checks.runner.invocation import PytestInvocation, TestFilter
from checks.runner.per_test_coverage import PerTestCoverage
from checks.runner.progress import ShowProgress
from checks.runner.pytest_result import PytestResult
from checks.runner.tracer import Tracer
from checks.standalone.paddock_checks_plugin.protocol import ForkRequest


class ForkedExperiments:
    def __init__(self, scratch: ScratchCopy, coverage: PerTestCoverage, likely_tests: Iterable[TestId]) -> None:
        """The server collects `likely_tests` too, so that it does not have to start again when they are asked for."""
        self._scratch = scratch
        self._coverage = coverage
        self._tests_to_collect = set(likely_tests)
        self._server: ForkServerClient | None = None
        self._after_collection: Snapshot | None = None
        self._can_fork = sys.platform == "linux"  # on macOS, the system's own libraries are not safe to fork
        self._passing_unedited: set[TestId] = set()

    def run(
        self,
        invocation: PytestInvocation,
        edits: Mapping[str, bytes | None],
        import_tracer: Tracer | None,
        show_progress: ShowProgress,
    ) -> PytestResult | None:
        """Run an invocation that is meant for the scratch copy, with `edits` applied there."""
        editable = {path: self._coverage.functions_called_only_by_tests(path) for path in edits}
        edits_only_functions = all(edits[path] is not None and editable[path] for path in edits)
        if not self._can_fork or not edits_only_functions or not set(edits) <= set(invocation.watched_sources):
            return None

        def run_child(tests: TestFilter, with_edits: bool) -> PytestResult | None:
            self._scratch.reset(edits if with_edits else {}, self._after_collection)
            request = ForkRequest(
                only_tests=list(tests.only or ()),
                fail_fast=tests.fail_fast,
                edited_files=editable if with_edits else {},
                child_environment=import_tracer.coverage_environment(self._scratch.run_folder) if import_tracer else {},
            )
            return server.run(request, invocation.suite.timeout, show_progress)

        try:
            server = self._server_with_tests(invocation, show_progress)
            result = run_child(invocation.test_filter, with_edits=bool(edits))
            if result is not None:
                self._verify(result, bool(edits), lambda test: run_child(TestFilter.of([test]), with_edits=False))
        except ForkServerFailed:
            self._can_fork = False
            self.close()
            return None
        return result

    def close(self) -> None:
        if self._server:
            self._server.close()
            self._server = None

    def _verify(
        self, result: PytestResult, has_edits: bool, run_unedited: Callable[[TestId], PytestResult | None]
    ) -> None:
        """Raise ForkServerFailed if forking may have caused a failure, because that test also fails without edits."""
        if result.shadowed_imports:
            raise ForkServerFailed
        if result.complete and not result.failures:
            if has_edits:
                # This child ran the project's hooks for the end of a session, which may have undone their set-up.
                self._passing_unedited.clear()
            else:
                self._passing_unedited.update(test.function for test in result.passed_among(result.outcomes))
            return
        failed_test = result.first_failed_function
        if not has_edits or failed_test is None:
            raise ForkServerFailed
        if failed_test not in self._passing_unedited:
            control = run_unedited(failed_test)
            if control is None or not control.passed:
                raise ForkServerFailed
            self._verify(control, has_edits=False, run_unedited=run_unedited)

    def _server_with_tests(self, invocation: PytestInvocation, show_progress: ShowProgress) -> ForkServerClient:
        """Return a server that has collected the invocation's tests."""
        functions = {test.function for test in invocation.test_filter.only or ()}
        if self._server and self._tests_to_collect.issuperset(functions):
            return self._server
        self.close()
        self._tests_to_collect.update(functions)
        self._scratch.reset({})
        run_folder = Path(tempfile.mkdtemp(dir=self._scratch.servers_folder))
        collect_only = TestFilter.of(sorted(self._tests_to_collect))
        self._server = ForkServerClient(replace(invocation, test_filter=collect_only), run_folder)
        self._server.start(show_progress)
        # Imports may have written files that the tests need, so each experiment starts from this state.
        self._after_collection = self._scratch.snapshot()
        if self._after_collection is None:
            raise ForkServerFailed
        return self._server

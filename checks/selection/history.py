"""The test history, which lets `--at-risk` select single test functions where the import graph selects whole files.

A run that measures the whole project records which functions each test ran, which files it opened and which folders it
listed. A later run leaves a test out if none of those has changed. The history is a cache: without it, more tests run.

It records functions and not lines, because an added `yield` or assignment changes a function even for the tests that
never reach that line. It records test functions and not their parameters, which are many and have unstable IDs.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from pydantic import ValidationError

from checks.context import RunContext
from checks.core.hashing import short_hash
from checks.core.messages import Clauses, Message
from checks.core.test_id import TestId
from checks.runner.per_test_coverage import PerTestCoverage
from checks.runner.pytest_result import PytestResult
from checks.selection.affected_tests import AffectedTests, AffectedTestsFinder
from checks.selection.history_format import Snapshot, SuiteHistory
from checks.selection.snapshot import take_snapshot
from checks.selection.suites import SuiteChoice, SuitePlan
from checks.selection.units_of_tests import predict_added_tests

_CACHE_FOLDER = "map"  # the workflows that `checks init` generates name this folder
_FORMAT_VERSION = 4
_MAX_SNAPSHOTS = 8  # the tests that are recorded only in a dropped snapshot run again


class TestHistory:
    def __init__(self, context: RunContext) -> None:
        self._context = context

    def narrow(self, plan: SuitePlan) -> SuitePlan:
        """Return the plan with each suite narrowed to the test functions that the change can affect."""
        suites = self._context.policy.suites
        selected = {choice.name: choice for choice in plan.selected}
        for name, suite in suites.items():
            if name in plan.always_whole or suite.hardware:  # code that runs on an accelerator is not traced
                continue
            choice = self._narrow_suite(selected.get(name) or SuiteChoice(name, Clauses(()), files=()))
            if choice:
                selected[name] = choice
        return replace(
            plan,
            selected=[selected[name] for name in suites if name in selected],
            left_out=[choice for choice in plan.left_out if choice.name not in selected],
        )

    def is_outdated(self, name: str) -> bool:
        """Return whether the suite has not been recorded since the change's merge base.

        Until it is, every run would also repeat the tests that other people's commits have affected.
        """
        if self._context.policy.suites[name].hardware:  # such a suite has no history
            return False
        change = self._context.change
        recent_commits = {change.merge_base, change.head, *(commit.sha for commit in change.commits)}
        return not any(snapshot.commit in recent_commits for snapshot in self._read(name).snapshots)

    def record(self, name: str, run: PytestResult, coverage: PerTestCoverage) -> None:
        """Add a run of the suite `name` to its history. The tests that did not run keep their older records."""
        history = self._read(name)
        snapshot = take_snapshot(self._context, run, coverage)

        files_not_collected = set(self._context.project.suite_files[name]).difference(snapshot.used_in_collection)
        collected: set[str] = set(coverage.collected)
        collected.update(test for test in history.collected if TestId(test).path in files_not_collected)

        older = _keep_only_tests(history.snapshots, collected.difference(snapshot.tests))
        snapshots = [*older, snapshot]
        while len(snapshots) > _MAX_SNAPSHOTS:
            del snapshots[1]  # keep the oldest snapshot, which is usually the only full run
        updated = SuiteHistory(key=history.key, collected=sorted(collected), snapshots=snapshots)
        self._context.cache.write(_cache_name(name), updated.model_dump_json(exclude_defaults=True))

    def _read(self, name: str) -> SuiteHistory:
        """Return the suite's history, or an empty one if it is missing, damaged or was made with other settings."""
        suite = self._context.policy.suites[name]
        key = short_hash(_FORMAT_VERSION, suite.tests, suite.args, suite.env, self._context.project.root)
        try:
            history = SuiteHistory.model_validate(self._context.cache.read(_cache_name(name)))
        except ValidationError:
            return SuiteHistory(key=key)
        return history if history.key == key else SuiteHistory(key=key)

    @cached_property
    def _finder(self) -> AffectedTestsFinder:
        return AffectedTestsFinder(self._context)

    def _narrow_suite(self, planned: SuiteChoice) -> SuiteChoice | None:
        """Return what to run in place of the files that the import graph chose, or None to keep to those."""
        history = self._read(planned.name)
        found = self._finder.find(history) if history.snapshots else None
        if found is None:
            return None
        suite_files = set(self._context.project.suite_files[planned.name])
        affected = frozenset(test for test in found.affected if TestId(test).path in suite_files)
        if not affected:
            return None  # the test files that import the change still show that it can be imported
        planned_files = suite_files if planned.files is None else set(planned.files)
        return self._choose_tests(planned, planned_files, history, replace(found, affected=affected))

    def _choose_tests(
        self, planned: SuiteChoice, planned_files: set[str], history: SuiteHistory, found: AffectedTests
    ) -> SuiteChoice:
        """Choose the affected tests, and every test in the planned files that is not known to be unaffected."""
        project = self._context.project
        changed_files = set(self._context.changed_paths)
        known_tests = [TestId(test) for test in history.collected]
        to_run = {TestId(test) for test in found.affected}
        # An edit to a Python test file is judged test by test. For any other file, all its tests or doctests run.
        whole_files = {path for path in changed_files if not (path.endswith(".py") and project.is_test(path))}
        for test in known_tests:
            if test.path in planned_files and (test.path in whole_files or test not in found.unaffected):
                to_run.add(test)

        # A changed file may have tests or doctests that the history does not know yet.
        fully_known_files = {test.path for test in known_tests} - changed_files
        files = {test.path for test in to_run} | (planned_files - fully_known_files)
        deselected = frozenset(test for test in known_tests if test.path in files and test not in to_run)
        if files == planned_files and not deselected:
            return planned

        partly_run_files = {test.path for test in deselected}
        # Whatever is not deselected runs, so this only completes the list that the plan shows.
        for file in self._context.change.files:
            if file.path in partly_run_files:
                to_run.update(test for test in predict_added_tests(file, project) if test not in deselected)
        return SuiteChoice(
            planned.name,
            Message("reason.map", count=len(found.affected), total=len(known_tests)),
            files=tuple(sorted(files)),
            deselected=deselected,
            selected=tuple(sorted(test for test in to_run if test.path in partly_run_files)),
            excused=tuple(sorted(planned_files - files)),
        )


def _cache_name(suite_name: str) -> str:
    return f"{_CACHE_FOLDER}/{suite_name}.json"


def _keep_only_tests(snapshots: Sequence[Snapshot], tests: set[str]) -> list[Snapshot]:
    """Return the snapshots with the records of `tests` only, dropping each snapshot that is left with none."""
    kept = []
    for snapshot in snapshots:
        records = {test: record for test, record in snapshot.tests.items() if test in tests}
        if records:
            kept.append(snapshot.model_copy(update={"tests": records}))
    return kept

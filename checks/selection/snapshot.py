"""Turns the per-test coverage of one run, which counts lines, into a snapshot of the history, which counts units.

python/units.py defines a unit. A context is coverage.py's label for whatever was running: a test, a fixture, the
collection of a test file, or an import.
"""

from collections.abc import Iterator

from checks.context import RunContext
from checks.core.test_id import TestId
from checks.python.project import Project
from checks.python.units import MODULE_LEVEL, RAW_CONTENT, UnitId, functions_by_line
from checks.runner.per_test_coverage import IMPORT_CONTEXT, PerTestCoverage
from checks.runner.pytest_result import PytestResult
from checks.selection.history_format import Snapshot, TestRecord
from checks.selection.tree_changes import TreeChanges
from checks.standalone.paddock_checks_statements import extract_definitions


def take_snapshot(context: RunContext, run: PytestResult, coverage: PerTestCoverage) -> Snapshot:
    index = _UnitIndex(context.project, coverage)
    failed = {TestId(failure.test).function for failure in (*run.failures, *run.tolerated)}
    skipped = {TestId(test).function for test, outcome in run.outcomes.items() if outcome == "skipped"}

    records: dict[str, TestRecord] = {}
    for test in coverage.seconds:  # the test functions that ran
        test_contexts = list(coverage.contexts(test))
        units: set[int] = set()
        for test_context in test_contexts:
            units |= index.used_in(test_context)
        is_untraceable = not coverage.untraceable.isdisjoint([TestId(test).path, *test_contexts])
        records[test] = TestRecord(
            units=sorted(units), failed=test in failed, incomplete=is_untraceable or test in skipped
        )

    test_files = {TestId(test).path for test in coverage.collected}
    used_in_collection = {path: sorted(index.used_in(path)) for path in test_files}
    used_on_import = sorted(index.used_in(IMPORT_CONTEXT))
    return Snapshot(
        commit=context.change.head,
        uncommitted=TreeChanges(context).hash_uncommitted_files(),
        units=list(index.numbers),
        used_on_import=used_on_import,
        used_in_collection=used_in_collection,
        tests=records,
    )


class _UnitIndex:
    """Numbers the units in the order in which they are first seen."""

    def __init__(self, project: Project, coverage: PerTestCoverage) -> None:
        self.numbers: dict[UnitId, int] = {}
        self._coverage = coverage
        self._functions_by_file = _functions_in_traced_files(project, coverage)
        self._numbers_by_context: dict[str, set[int]] = {}  # many tests share the context of a fixture

    def used_in(self, coverage_context: str) -> set[int]:
        """Return the numbers of the units that were run or opened in a context."""
        if coverage_context not in self._numbers_by_context:
            units = self._units_used_in(coverage_context)
            numbers = {self.numbers.setdefault(unit, len(self.numbers)) for unit in units}
            self._numbers_by_context[coverage_context] = numbers
        return self._numbers_by_context[coverage_context]

    def _units_used_in(self, coverage_context: str) -> Iterator[UnitId]:
        for path, lines in self._coverage.lines.get(coverage_context, {}).items():
            functions = self._functions_by_file.get(path)
            if functions is None:
                yield path, RAW_CONTENT  # the file could not be parsed, so any edit to it counts
                continue
            for name in {functions.get(line, MODULE_LEVEL) for line in lines}:
                yield path, name
        own_file = TestId(coverage_context).path
        for path in self._coverage.opened.get(coverage_context, ()):
            if path != own_file:  # a test may use its own file as sample data, and it runs anyway when that changes
                yield path, RAW_CONTENT


def _functions_in_traced_files(project: Project, coverage: PerTestCoverage) -> dict[str, dict[int, str]]:
    """Return, for each traced file that can be parsed, the function of each line."""
    paths = sorted(set[str]().union(*coverage.lines.values()))
    with project.parser.cached_on_disk(extract_definitions):
        parsed = project.parser.extract_all(extract_definitions, [project.source(path) for path in paths])
    functions = {}
    for path, definitions in zip(paths, parsed, strict=True):
        if definitions is not None:
            functions[path] = functions_by_line(definitions)
    return functions

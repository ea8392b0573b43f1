"""Uses a suite's test history to tell which of its tests a change affects, and which it cannot affect.

A test is affected if it used a unit (see python/units.py) that the change edits. It is unaffected only if its record is
complete and still true, which means that nothing it used has changed since it was recorded, on any branch. Nothing is
known about the other tests, so the import graph decides for those.
"""

from collections.abc import Collection
from dataclasses import dataclass

from checks.context import RunContext
from checks.core.paths import PathSet
from checks.core.test_id import TestId
from checks.python.units import MODULE_LEVEL, RAW_CONTENT, UnitId, UnitsByPath
from checks.selection.declarations import DeclarationResolver
from checks.selection.history_format import Snapshot, SuiteHistory
from checks.selection.tree_changes import TreeChanges
from checks.selection.units_of_tests import TEST_PREFIX, edited_test_names


@dataclass(frozen=True)
class AffectedTests:
    affected: frozenset[str]
    unaffected: frozenset[str]


class AffectedTestsFinder:
    def __init__(self, context: RunContext) -> None:
        self._context = context
        self._docs = PathSet(context.policy.docs or (), context.project.root)
        self._tree = TreeChanges(context)
        self._declarations = DeclarationResolver(context)
        self._change = self._declarations.resolve(self._tree.since_merge_base())

    def find(self, history: SuiteHistory) -> AffectedTests | None:
        """Return None if the change touches a file about which the history can say nothing."""
        recorded: set[UnitId] = set()
        for snapshot in history.snapshots:
            recorded.update(snapshot.units)
        edited = self._widen_unrecorded_functions(self._change.edited, recorded)
        if not all(self._users_are_known(path, units, recorded) for path, units in edited.items()):
            return None
        changed = _merge(edited, self._change.readers)

        affected: set[str] = set()
        unaffected: set[str] = set()
        for snapshot in history.snapshots:
            using_change = self._tests_using(snapshot, changed)
            affected |= using_change
            unaffected |= self._tests_with_valid_records(snapshot, recorded) - using_change
        return AffectedTests(frozenset(affected), frozenset(unaffected))

    def _widen_unrecorded_functions(self, edited: UnitsByPath, recorded: set[UnitId]) -> UnitsByPath:
        """Count a whole module as edited if no test was seen in one of its edited functions.

        Such a function may still run without being traced, as a kernel that is compiled from Python source does.
        """
        widened = {}
        for path, units in edited.items():
            widened[path] = set(units)
            functions = [unit for unit in units if unit != RAW_CONTENT and not unit.startswith(TEST_PREFIX)]
            if any((path, function) not in recorded for function in functions):
                widened[path].add(MODULE_LEVEL)
        return widened

    def _users_are_known(self, path: str, units: Collection[str], recorded: set[UnitId]) -> bool:
        only_traced_functions = path.endswith(".py") and MODULE_LEVEL not in units
        if only_traced_functions or path in self._context.import_graph.imports:
            return True
        return self._readers_are_known(path, recorded)

    def _readers_are_known(self, path: str, recorded: set[UnitId]) -> bool:
        """Return whether a file or folder matters only to the tests that were seen to open it or to list it.

        That does not hold for a file of the project that no test was seen to open, since native code may read it.
        """
        is_folder_listing = path.endswith("/")
        if is_folder_listing or (path, RAW_CONTENT) in recorded:
            return True
        return path in self._docs or not self._context.project.contains(path)

    def _tests_with_valid_records(self, snapshot: Snapshot, recorded: set[UnitId]) -> set[str]:
        """Return the tests that passed, were fully traced, and used nothing that has changed since the snapshot."""
        changed_since = self._tree.since_snapshot(snapshot)
        if changed_since is None:
            return set()
        if not all(path.endswith(".py") or self._readers_are_known(path, recorded) for path in changed_since):
            return set()
        resolved = self._declarations.resolve(changed_since)
        outdated = self._tests_using(snapshot, _merge(resolved.edited, resolved.readers))
        complete = {test for test, record in snapshot.tests.items() if not record.incomplete and not record.failed}
        return complete - outdated

    def _tests_using(self, snapshot: Snapshot, changed: UnitsByPath) -> set[str]:
        """Return the snapshot's tests that used a changed unit, or that import a file whose import it affects."""
        changed_indexes = set()
        for index, (path, unit) in enumerate(snapshot.units):
            if path in changed and (unit == RAW_CONTENT or unit in changed[path]):
                changed_indexes.add(index)

        # An import runs once, but any test that imports the file may use what it computed.
        import_changed = {snapshot.units[index][0] for index in changed_indexes.intersection(snapshot.used_on_import)}
        if any(not path.endswith(".py") for path in import_changed):
            return set(snapshot.tests)  # some import read a changed data file, and it is not recorded which one did
        import_changed.update(path for path, units in changed.items() if MODULE_LEVEL in units)
        changed_indexes.update(index for index, (path, _) in enumerate(snapshot.units) if path in import_changed)
        for test_file, indexes in snapshot.used_in_collection.items():
            if not changed_indexes.isdisjoint(indexes):
                import_changed.add(test_file)

        importers = self._context.import_graph.importers(import_changed)
        tests = self._edited_tests(snapshot, changed)
        for test, record in snapshot.tests.items():
            if TestId(test).path in importers or not changed_indexes.isdisjoint(record.units):
                tests.add(test)
        return tests

    def _edited_tests(self, snapshot: Snapshot, changed: UnitsByPath) -> set[str]:
        """Return the tests whose own code changed, and those of other files that may call or inherit such a test."""
        names_by_path = {path: names for path, units in changed.items() if (names := edited_test_names(units))}
        other_users: set[str] = set()
        for path in names_by_path:
            other_users.update(user for user in self._context.import_graph.importers({path}) if user != path)
        tests: set[str] = set()
        for test in map(TestId, snapshot.tests):
            # A decorator may generate tests whose names only contain that of the function.
            if test.path in other_users or any(name in test.name for name in names_by_path.get(test.path, ())):
                tests.add(test)
        return tests


def _merge(first: UnitsByPath, second: UnitsByPath) -> UnitsByPath:
    return {path: {*first.get(path, ()), *second.get(path, ())} for path in {*first, *second}}

"""Narrows a suite to single tests, by what each ran and opened before. Where the map cannot know, the plan stands."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from checks.core.paths import PathSet
from checks.core.test_id import TestId
from checks.python.imports import ImportGraph
from checks.python.project import Project
from checks.python.units import MODULE, OPENED, Edits
from checks.selection.history_format import Snapshot, SuiteMap


@dataclass(frozen=True)
class Sight:
    """What is known of the project as it is now."""

    graph: ImportGraph
    project: Project
    docs: PathSet  # the files that the policy calls documentation
    resolved: Callable[[Edits], tuple[Edits, Edits]]  # edits without declarations, and the code that may look at those

    def is_inert(self, path: str) -> bool:
        """Whether a change to `path` matters only to the tests that were seen to open it, or to list it."""
        return path.endswith("/") or path in self.docs or not self.project.contains(path)


@dataclass(frozen=True)
class Narrowed:
    touching: frozenset[str]  # the tests that reach the change
    spared: frozenset[str]  # those that cannot


def narrow(known: SuiteMap, change: Edits, drifts: Sequence[Edits | None], sight: Sight) -> Narrowed | None:
    """`drifts` say how the tree differs from each snapshot's. An entry that they touch may no longer be true."""
    change, looking = sight.resolved(change)
    ever = {unit for snapshot in known.snapshots for unit in snapshot.units}
    # A function that no test was seen in may be compiled, as a kernel is, and a file that none opened read natively.
    unseen = {path for path, names in change.items() if any((path, n) not in ever for n in {*names} - {OPENED})}
    for path in change:
        by_tracing = path.endswith(".py") and path not in unseen and MODULE not in change[path]
        if not (by_tracing or path in sight.graph.imports or (path, OPENED) in ever or sight.is_inert(path)):
            return None
    change = {path: {*names, MODULE} if path in unseen else names for path, names in change.items()}

    touching: set[str] = set()
    spared: set[str] = set()
    for snapshot, drift in zip(known.snapshots, drifts, strict=True):
        touched = _touched(snapshot, _joined(change, looking), sight)
        touching |= touched
        if drift is not None and all(p.endswith(".py") or (p, OPENED) in ever or sight.is_inert(p) for p in drift):
            clear = (test for test, entry in snapshot.tests.items() if not (entry.opaque or entry.failed))
            spared |= set(clear) - touched - _touched(snapshot, _joined(*sight.resolved(drift)), sight)
    return Narrowed(frozenset(touching), frozenset(spared))


def _joined(one: Edits, other: Edits) -> Edits:
    return {path: {*one.get(path, ()), *other.get(path, ())} for path in {*one, *other}}


def _touched(snapshot: Snapshot, edits: Edits, sight: Sight) -> set[str]:
    units = snapshot.units
    edited = {at for at, (path, name) in enumerate(units) if path in edits and (name == OPENED or name in edits[path])}
    # What an import computed once may be used by any test that imports it.
    once = {units[at][0] for at in edited.intersection(snapshot.shared)}
    if any(not path.endswith(".py") for path in once):
        return set(snapshot.tests)
    once |= {path for path, names in edits.items() if MODULE in names}
    edited |= {at for at, (path, _) in enumerate(units) if path in once}
    once |= {path for path, used in snapshot.collecting.items() if not edited.isdisjoint(used)}
    importing = sight.graph.importers(once)
    return {
        test
        for test, its in snapshot.tests.items()
        if TestId(test).path in importing or not edited.isdisjoint(its.units)
    }

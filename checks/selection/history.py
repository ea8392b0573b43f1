"""Keeps each suite's map from its tests to what they touch, and narrows a plan by it."""

import hashlib
import uuid
from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import cache, cached_property

from pydantic import ValidationError

from checks.context import RunContext
from checks.core.hashing import short_hash
from checks.core.messages import Clauses, Message
from checks.core.paths import PathSet, parent_folders
from checks.core.test_id import TestId
from checks.git.diff import IGNORE_SUBMODULES
from checks.python.encoding import decode_source
from checks.python.units import MODULE, OPENED, Edits, Unit, differing, read_units
from checks.runner.per_test_coverage import IMPORT_CONTEXT, PerTestCoverage, folder_listing_path
from checks.runner.pytest_result import PytestResult
from checks.selection.declarations import Declarations
from checks.selection.history_format import Entry, Snapshot, SuiteMap
from checks.selection.narrowing import Narrowed, Sight, narrow
from checks.selection.suites import SuiteChoice, SuitePlan

_FORMAT = 3
_MOST_SNAPSHOTS = 8  # the tests of an older one are unknown again
_MOST_DRIFTED_FILES = 2000


class TestHistory:
    def __init__(self, context: RunContext) -> None:
        self._context = context
        self._units = cache(lambda path: read_units(context.project.source(path)))

    def narrow(self, plan: SuitePlan) -> SuitePlan:
        """A suite that the change triggers by name runs whole, and so does one whose hardware hides what it runs."""
        chosen, left_out = (
            {choice.name: choice for choice in plan.selected},
            {each.name: each for each in plan.left_out},
        )
        for name, suite in self._context.policy.suites.items():
            if name in plan.triggered or suite.hardware:
                continue
            if not (known := self._read(name)).snapshots:
                continue
            drifts = [self._drift(snapshot) for snapshot in known.snapshots]
            found = narrow(known, self._change, drifts, self._sight)
            # If no test reaches the change, the files that import it still show that it can be imported.
            if found and (choice := self._choice(chosen.get(name) or SuiteChoice(name, Clauses(()), ()), known, found)):
                chosen[name] = choice
                left_out.pop(name, None)
        order = self._context.policy.suites
        return replace(plan, selected=[chosen[name] for name in order if name in chosen], left_out=[*left_out.values()])

    def record(self, name: str, run: PytestResult, reach: PerTestCoverage) -> None:
        known, index = self._read(name), dict[Unit, int]()

        @cache
        def places(coverage_context: str) -> frozenset[int]:
            return frozenset(index.setdefault(unit, len(index)) for unit in self._reached(reach, coverage_context))

        failed = {TestId(failure.test).function for failure in (*run.failures, *run.tolerated)}
        skipped = {TestId(test).function for test, outcome in run.outcomes.items() if outcome == "skipped"}
        tests = {
            test: Entry(
                units=sorted(frozenset().union(*map(places, reach.contexts(test)))),
                failed=test in failed,
                opaque=test in skipped or not reach.untraceable.isdisjoint([TestId(test).path, *reach.contexts(test)]),
            )
            for test in reach.seconds
        }
        files = {TestId(test).path for test in reach.collected}
        collecting, shared = {path: sorted(places(path)) for path in files}, sorted(places(IMPORT_CONTEXT))
        head = self._context.change.head
        edited = {path: self._outline(path) for path in self._differing_from(head)}
        snapshot = Snapshot(
            commit=head, edited=edited, units=list(index), shared=shared, collecting=collecting, tests=tests
        )
        kept = set(self._context.project.suite_files[name]) - files
        collected = reach.collected.union(test for test in known.collected if TestId(test).path in kept)
        older = [
            old.model_copy(update={"tests": left})
            for old in known.snapshots
            if (left := {test: its for test, its in old.tests.items() if test in collected and test not in tests})
        ]
        # The oldest is as a rule the one whole run, so it is the middle that gives way.
        snapshots = [*older[:1], *older[1:][2 - _MOST_SNAPSHOTS :], snapshot]
        updated = SuiteMap(key=known.key, collected=sorted(collected), snapshots=snapshots)
        self._context.cache.write(f"map/{name}.json", updated.model_dump_json(exclude_defaults=True))

    def _read(self, name: str) -> SuiteMap:
        suite = self._context.policy.suites[name]
        key = short_hash(_FORMAT, suite.tests, suite.args, suite.env, self._context.project.root)
        try:
            known = SuiteMap.model_validate(self._context.cache.read(f"map/{name}.json"))
        except ValidationError:
            return SuiteMap(key=key)
        return known if known.key == key else SuiteMap(key=key)

    def _choice(self, planned: SuiteChoice, known: SuiteMap, found: Narrowed) -> SuiteChoice | None:
        everything = set(self._context.project.suite_files[planned.name])
        touching = [test for test in found.touching if TestId(test).path in everything]
        if not touching:
            return None
        due = set(everything if planned.files is None else planned.files)
        changed = set(self._context.changed_paths)  # such a file may hold new tests, or doctests
        listed = {TestId(test).path for test in known.collected} - changed
        unneeded = {test for test in found.spared if TestId(test).path not in changed}
        needed = {*touching, *(test for test in known.collected if TestId(test).path in due and test not in unneeded)}
        files = {TestId(test).path for test in needed} | (due - listed)
        spared = frozenset(test for test in known.collected if TestId(test).path in files and test not in needed)
        if files == due and not spared:
            return planned
        partly = {TestId(test).path for test in spared}
        return SuiteChoice(
            planned.name,
            Message("reason.map", count=len(touching), total=len(known.collected)),
            tuple(sorted(files)),
            deselected=spared,
            selected=tuple(sorted(test for test in needed if TestId(test).path in partly)),
            excused=tuple(sorted(due - files)),
        )

    def _reached(self, reach: PerTestCoverage, coverage_context: str) -> Iterator[Unit]:
        for path, lines in reach.lines.get(coverage_context, {}).items():
            of_line = self._units(path).of_line
            yield from ((path, name) for name in {of_line.get(line, MODULE) for line in lines})
        # A test may take its own file for a sample. It runs anyway when that changes.
        yield from (
            (path, OPENED) for path in reach.opened.get(coverage_context, ()) if path != TestId(coverage_context).path
        )

    @cached_property
    def _sight(self) -> Sight:
        context = self._context
        docs = PathSet(context.policy.docs or (), context.project.root)
        return Sight(context.import_graph, context.project, docs, Declarations(context, self._units).resolved)

    @cached_property
    def _change(self) -> Edits:
        return self._edits(self._context.change.merge_base, self._context.changed_paths, {})

    def _drift(self, snapshot: Snapshot) -> Edits | None:
        if not self._context.repository.resolve_commit(snapshot.commit):
            return None
        paths = {*self._differing_from(snapshot.commit), *snapshot.edited}
        return self._edits(snapshot.commit, paths, snapshot.edited) if len(paths) <= _MOST_DRIFTED_FILES else None

    def _differing_from(self, commit: str) -> list[str]:
        repository, change = self._context.repository, self._context.change
        tracked = repository.list_paths("diff-index", "--name-only", "--no-renames", IGNORE_SUBMODULES, commit)
        return [*tracked, *(file.path for file in change.files if file.untracked)]

    def _edits(self, commit: str | None, paths: Collection[str], outlines: dict[str, dict[str, str]]) -> Edits:
        contents = self._context.repository.files_at(commit, [path for path in paths if path not in outlines])
        edits = {}
        for path in paths:
            old = outlines.get(path) or self._outline_of(path, contents.get(path))
            if old != (new := self._outline(path)):
                edits[path] = differing(old, new)
            if bool(old) != bool(new):  # the file was added or deleted, perhaps with the folders above it
                edits.update({folder_listing_path(folder): {OPENED} for folder in parent_folders(path)})
        return edits

    def _outline(self, path: str) -> dict[str, str]:
        file = self._context.project.top / path
        if file.is_dir() or file.is_symlink():  # there is no telling what it holds, so it never looks the same
            return {MODULE: uuid.uuid4().hex}
        return self._outline_of(path, file.read_bytes() if file.is_file() else None)

    def _outline_of(self, path: str, content: bytes | None) -> dict[str, str]:
        """Tests are not traced, so each of their files is one unit."""
        if content is None:
            return {}
        whole = hashlib.sha256(content).hexdigest()[:16]
        if not path.endswith(".py") or self._context.project.is_test(path):
            return {MODULE: whole}
        return read_units(decode_source(content)).outline | {OPENED: whole}

"""Compares the working tree with an earlier state, unit by unit. python/units.py defines a unit."""

import hashlib
import uuid
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from checks.context import RunContext
from checks.core.paths import parent_folders
from checks.git.diff import IGNORE_SUBMODULES
from checks.python.encoding import decode_source
from checks.python.units import MODULE_LEVEL, RAW_CONTENT, UnitHashes, UnitsByPath, changed_units, hash_units
from checks.runner.per_test_coverage import folder_listing_path
from checks.selection.history_format import Snapshot
from checks.selection.units_of_tests import TEST_PREFIX, hash_test_file_units

_MAX_FILES_CHANGED_SINCE_SNAPSHOT = 2000  # comparing more would take long, and would leave few records valid
_CONTENT_HASH_LENGTH = 16


@dataclass(frozen=True)
class TreeChanges:
    context: RunContext

    def since_merge_base(self) -> UnitsByPath:
        """Return the units that the change edits."""
        return self._changed_units(self.context.change.merge_base, self.context.changed_paths, known_hashes={})

    def since_snapshot(self, snapshot: Snapshot) -> UnitsByPath | None:
        """Return the units that changed since the snapshot, or None if its commit is gone or too much has changed."""
        if not self.context.repository.resolve_commit(snapshot.commit):
            return None
        paths = {*self._paths_differing_from(snapshot.commit), *snapshot.uncommitted}
        if len(paths) > _MAX_FILES_CHANGED_SINCE_SNAPSHOT:
            return None
        return self._changed_units(snapshot.commit, paths, known_hashes=snapshot.uncommitted)

    def hash_uncommitted_files(self) -> dict[str, dict[str, str]]:
        """Return the unit hashes of each file that differs from the head commit, since git has no copy of it."""
        return {path: self._hash_working_file(path) for path in self._paths_differing_from(self.context.change.head)}

    def _paths_differing_from(self, commit: str) -> list[str]:
        repository = self.context.repository
        tracked = repository.list_paths("diff-index", "--name-only", "--no-renames", IGNORE_SUBMODULES, commit)
        untracked = [file.path for file in self.context.change.files if file.untracked]
        return tracked + untracked

    def _changed_units(
        self, commit: str | None, paths: Collection[str], known_hashes: Mapping[str, UnitHashes]
    ) -> UnitsByPath:
        """Compare `paths` with their `known_hashes`, or else with their content at `commit`."""
        old_contents = self.context.repository.files_at(commit, [path for path in paths if path not in known_hashes])
        changed = {}
        for path in paths:
            old = known_hashes.get(path) or self._hash_content(path, old_contents.get(path))
            new = self._hash_working_file(path)
            if old != new:
                # A new test may override an inherited one, which has a record.
                new_tests = {unit for unit in new if unit.startswith(TEST_PREFIX) and unit not in old}
                changed[path] = changed_units(old, new) | new_tests
            if bool(old) != bool(new):  # the file was added or deleted, perhaps with the folders above it
                for folder in parent_folders(path):
                    changed[folder_listing_path(folder)] = {RAW_CONTENT}
        return changed

    def _hash_working_file(self, path: str) -> dict[str, str]:
        file = self.context.project.top / path
        if file.is_dir() or file.is_symlink():
            return {MODULE_LEVEL: uuid.uuid4().hex}  # its content is not compared, so it always counts as changed
        return self._hash_content(path, file.read_bytes() if file.is_file() else None)

    def _hash_content(self, path: str, content: bytes | None) -> dict[str, str]:
        if content is None:
            return {}
        project = self.context.project
        content_hash = hashlib.sha256(content).hexdigest()[:_CONTENT_HASH_LENGTH]
        if not path.endswith(".py"):
            return {MODULE_LEVEL: content_hash}
        split_and_hash = hash_test_file_units if project.is_test(path) else hash_units
        return split_and_hash(decode_source(content), project.parser) | {RAW_CONTENT: content_hash}

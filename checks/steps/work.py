"""The change in hand, with the project that it is made to."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from checks.model.change import Change, ChangedFile
from checks.model.errors import CannotCheck
from checks.model.paths import join
from checks.model.project import Project
from checks.model.report import File, FileScope
from checks.rules.tags import impact
from checks.sources.cache import Cache
from checks.sources.git import Repository
from checks.sources.history import branch_of, find_base, read_change
from checks.sources.layout import PYTEST_SETTINGS_FILES, pytest_import_path, read_project
from checks.sources.scope import read_scope
from checks.sources.symlinks import with_aliases
from checks.sources.temporary import temporary_folder
from checks.sources.text import decode_source
from checks.steps.settings import Settings
from checks.testing.imports import ImportGraph


@dataclass(frozen=True)
class Work:
    settings: Settings
    repository: Repository
    change: Change
    project: Project
    target: str | None

    @property
    def cache(self) -> Cache:
        return Cache.of(self.repository)

    @cached_property
    def files(self) -> list[File]:
        return [File(path=file.path, status=file.status, old_path=file.old_path) for file in self.change.files]

    @cached_property
    def scope(self) -> list[FileScope]:
        return read_scope(self.change, self.old_source, self.project.source)

    @cached_property
    def changed_modules(self) -> list[str]:
        """The Python files, other than tests, that the change adds or edits."""
        paths = (file.path for file in self.change.files if file.status != "deleted" and file.path.endswith(".py"))
        return [path for path in paths if not self.project.is_test(path)]

    @cached_property
    def changed_paths(self) -> list[str]:
        """Every path that the change touches, including the paths that lead there through a symbolic link."""
        return with_aliases(self.change.paths, self.project.top, self.project.files)

    @cached_property
    def graph(self) -> ImportGraph:
        return ImportGraph(self.project, gone=[path for path in self.changed_paths if path not in self.project.files])

    @cached_property
    def pytest_import_path(self) -> frozenset[str]:
        """The folders that pytest's own settings put on the import path, at the head or at the merge base."""
        root = self.project.root
        folders = pytest_import_path(self.project.folder, root)
        settings = {join(root, name): name for name in PYTEST_SETTINGS_FILES}
        with temporary_folder() as old_settings, suppress(CannotCheck):  # the change may be the one that repairs them
            for file in self.change.files:
                name = settings.get(file.old_path or file.path)
                if name and file.old_blob:
                    (content,) = self.repository.blobs([file.old_blob])
                    (old_settings / name).write_bytes(content)
            folders |= pytest_import_path(old_settings, root)
        return frozenset(folders)

    def old_source(self, file: ChangedFile) -> str:
        """Of a Python file, at the merge base."""
        return self._old_python.get(file.old_blob or "", "")

    @cached_property
    def _old_python(self) -> dict[str, str]:
        ids = [file.old_blob for file in self.change.files if file.old_blob and file.path.endswith(".py")]
        blobs = zip(ids, self.repository.blobs(ids), strict=True)
        return {blob: decode_source(data) for blob, data in blobs}

    @cached_property
    def impact(self) -> list[str]:
        return impact(self.change.paths, self.settings.policy.impact, self.project.root)


def read_work(settings: Settings, base: str | None, target: str | None, own_files: Iterable[Path] = ()) -> Work:
    """`own_files` are the command's inputs and output, which are no part of the change even if they lie in the tree."""
    repository = settings.repository or Repository.around(settings.start)
    base = base or find_base(repository, target or settings.policy.base)
    inside = (path.resolve() for path in own_files if path.resolve().is_relative_to(repository.top))
    change = read_change(repository, base, {path.relative_to(repository.top).as_posix() for path in inside})
    project = read_project(repository.top, settings.start, repository.files(), settings.found)
    return Work(settings, repository, change, project, target or branch_of(repository, base))

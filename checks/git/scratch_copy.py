"""Provides the *scratch copy*, a temporary copy of the working tree in which experiments run.

An experiment runs a variant of the project, such as a mutant or the base version of a fix, and must not touch the
user's files. The temporary folder has this layout:

    copy/NAME/    the copy of the working tree, under the working tree's own name
    home/         a private home folder
    tmp/          a private temporary folder
    overlay/      the virtual environment of a command, a measurement or the base's build
    run/          the run folder of the current experiment
    servers/      the run folders of the fork servers, which outlive the experiments
"""

import os
import posixpath
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, suppress
from functools import cached_property
from pathlib import Path

from checks.core.change import ChangedFile
from checks.core.errors import CannotCheck
from checks.core.paths import parent_folders
from checks.core.temporary import remove_tree, temporary_folder
from checks.git.private_home import CACHE_FOLDER, private_home_entries
from checks.git.repository import Repository
from checks.git.tree_copy import CopyBudget, Entry, File, Folder, Link, TreeCopy, Unmanaged, entries_to_copy

_HOME_FOLDER = "home"
_TEMP_FOLDER = "tmp"
_RUN_FOLDER = "run"
_SERVERS_FOLDER = "servers"

# Whatever exceeds these limits is linked instead of copied.
_MIB = 1024**2
_MAX_SMALL_FILE_BYTES = 4 * _MIB  # a file of up to this size is always copied
_MAX_LARGE_FILES_BYTES = 256 * _MIB  # for all larger files together
_MAX_FOLDER_BYTES = 64 * _MIB  # for each submodule, and for each folder that git ignores
_MAX_FOLDER_ENTRIES = 10_000
# Outside the sandbox, a program can write through a link. So the folders that it is likely to write to get more.
_MAX_WRITTEN_FOLDER_BYTES = 2048 * _MIB
_MAX_WRITTEN_FOLDER_ENTRIES = 100_000

_BUILD_FOLDER_NAMES = ("build", "builddir", "_build", "_skbuild", "target", "dist", "out")
# CMake and Meson record the absolute path of the source in these files.
_CONFIGURED_BUILD_FILES = ("CMakeCache.txt", "meson-info")

Snapshot = Mapping[str, Entry]
"""The state of the whole temporary folder, by path."""


class BaseEdits(dict[str, bytes | None]):
    """The edits that take files back to the merge base. Unlike a mutant, the result has to be built before it runs."""


class ScratchCopy:
    """Nothing is copied until the first `reset`. `files` are the working tree's files that git does not ignore."""

    def __init__(self, repository: Repository, files: Iterable[str], is_sandboxed: bool = True) -> None:
        self._repository = repository
        self._is_sandboxed = is_sandboxed
        self._files = frozenset(files)
        self._copy_folder = f"copy/{repository.top.name}"
        self._cleanup = ExitStack()
        self._home_and_temp_entries: dict[str, Entry] = {}

    @cached_property
    def root(self) -> Path:
        """The temporary folder that holds the copy, the private home folder and the private temporary folder."""
        return self._cleanup.enter_context(temporary_folder())

    @property
    def top(self) -> Path:
        """The top folder of the copy of the working tree."""
        return self.root / self._copy_folder

    @property
    def working_tree(self) -> Path:
        """The top folder of the original."""
        return self._repository.top

    @property
    def overlay_folder(self) -> Path:
        """The place for a virtual environment. Each `reset` removes it."""
        return self.root / "overlay"

    @property
    def ignored_links(self) -> list[str]:
        """The paths that git ignores in the working tree, and that are links in the copy."""
        links = [path for path, entry in self._working_tree_entries.items() if isinstance(entry, Link)]
        return [path for path in links if self._files.isdisjoint([path, *parent_folders(path)])]

    @property
    def servers_folder(self) -> Path:
        """The one folder whose content `reset` leaves alone."""
        return self.root / _SERVERS_FOLDER

    @property
    def run_folder(self) -> Path:
        """The folder for the files of the current experiment's pytest. Each `reset` empties it."""
        return self.root / _RUN_FOLDER

    def private_environment(self) -> dict[str, str]:
        """Return variables that give a program private home, cache and temporary folders. `reset` then creates them."""
        if not self._home_and_temp_entries:
            self._home_and_temp_entries = {_TEMP_FOLDER: Folder(), **private_home_entries(_HOME_FOLDER)}
        home = self.root / _HOME_FOLDER
        temp = str(self.root / _TEMP_FOLDER)
        return {
            "HOME": str(home),
            "XDG_CACHE_HOME": str(home / CACHE_FOLDER),
            "TMPDIR": temp,
            "TEMP": temp,
            "TMP": temp,
            "UV_CACHE_DIR": f"{temp}/uv",  # uv does not start if its cache is read-only
        }

    def base_contents(self, files: Iterable[ChangedFile]) -> BaseEdits:
        """Return the edits that make `reset` take these files back to their state at the merge base."""
        edits = BaseEdits()
        old_blob_ids = {}
        for file in files:
            if file.status in ("added", "renamed"):
                edits[file.path] = None
            if file.old_blob:
                old_blob_ids[file.old_path or file.path] = file.old_blob
        old_contents = self._repository.read_blobs(list(old_blob_ids.values()))
        edits.update(zip(old_blob_ids, old_contents, strict=True))
        return edits

    def reset(self, edits: Mapping[str, bytes | None], snapshot: Snapshot | None = None) -> Path:
        """Make the copy equal to the working tree, or to a `snapshot`, with `edits` applied. Return its top folder.

        `edits` maps a path to its new content, or to None to delete it. Whatever the last experiment changed is undone.
        """
        replaced = {f"{self._copy_folder}/{path}" for path in edits}
        replaced_folders = tuple(f"{path}/" for path in replaced)
        entries = {}
        for path, entry in (snapshot or self._unedited_entries()).items():
            if path not in replaced and not path.startswith(replaced_folders):
                entries[path] = entry
        for path, content in edits.items():
            if content is not None:
                entries[f"{self._copy_folder}/{path}"] = File(self._repository.top / path, content)
        try:
            self._tree.update(entries)
        except OSError as error:
            raise CannotCheck(
                f"Cannot copy the working tree to {self.top}: {error.strerror}.",
                "Set TMPDIR to a folder with enough free space, or skip the steps that need the copy with "
                "`--skip analyse proof mutants`.",
            ) from None
        return self.top

    def empty_unusable_build_folders(self) -> None:
        """Empty the ignored build folders in which the copy cannot be built, so that the build starts afresh.

        Such a folder is too large, so that parts of it are read-only links, or it is configured for the working tree.
        """
        ignored_links = set(self.ignored_links)
        unusable = set()
        for path in self._working_tree_entries:
            is_too_large = path in ignored_links and not (self._repository.top / path).is_symlink()
            if is_too_large or posixpath.basename(path) in _CONFIGURED_BUILD_FILES:
                unusable.update(self._build_folders.intersection([path, *parent_folders(path)]))
        for folder in unusable:
            if (self.top / folder).is_symlink():
                (self.top / folder).unlink()
            else:
                remove_tree(self.top / folder)
            (self.top / folder).mkdir(exist_ok=True)

    def snapshot(self) -> Snapshot | None:
        """Return the present state, with the files that programs have written since the last `reset`, if possible."""
        try:
            return self._tree.current_entries(self._unedited_entries())
        except OSError:
            return None

    def reread_working_tree(self) -> None:
        """Make the next `reset` copy what has changed in the working tree since the first one."""
        vars(self).pop("_working_tree_entries", None)

    def close(self) -> None:
        """Delete the temporary folder."""
        self._cleanup.close()

    def _unedited_entries(self) -> dict[str, Entry]:
        entries: dict[str, Entry] = {self._copy_folder: Folder(), _RUN_FOLDER: Folder(), _SERVERS_FOLDER: Unmanaged()}
        for path, entry in self._working_tree_entries.items():
            entries[f"{self._copy_folder}/{path}"] = entry
        return entries | self._home_and_temp_entries

    @cached_property
    def _tree(self) -> TreeCopy:
        return TreeCopy(self.root)

    @cached_property
    def _working_tree_entries(self) -> dict[str, Entry]:
        """The entries that copy the working tree, by repository path.

        They include the files that git ignores, because tests may need generated code or compiled extensions.
        """
        large_files_budget = CopyBudget(_MAX_LARGE_FILES_BYTES)
        entries: dict[str, Entry] = {}
        for path in sorted(self._files | self._outermost_ignored_paths()):
            source = self._repository.top / path
            with suppress(FileNotFoundError):  # the tests may be running, and may delete a file at any time
                if source.is_symlink() or not source.is_file():
                    entries |= entries_to_copy(source, path, self._folder_budget(path))
                elif source.stat().st_size <= _MAX_SMALL_FILE_BYTES:
                    entries[path] = File.copy_of(source, source.stat())
                else:
                    entries[path] = large_files_budget.copy_or_link(source)

        for path, entry in entries.items():
            if isinstance(entry, Link) and entry.target.is_symlink():
                entries[path] = Link(self._link_target_for_copy(entry.target))
        return entries

    def _folder_budget(self, path: str) -> CopyBudget:
        is_submodule = path in self._files
        if not self._is_sandboxed and (is_submodule or path in self._build_folders):
            return CopyBudget(_MAX_WRITTEN_FOLDER_BYTES, _MAX_WRITTEN_FOLDER_ENTRIES)
        return CopyBudget(_MAX_FOLDER_BYTES, _MAX_FOLDER_ENTRIES)

    @cached_property
    def _build_folders(self) -> set[str]:
        return {path for path in self._outermost_ignored_paths() if posixpath.basename(path) in _BUILD_FOLDER_NAMES}

    def _outermost_ignored_paths(self) -> set[str]:
        """Return the ignored files and folders, except those inside another one and the folders that hold `files`."""
        project_folders: set[str] = set()
        for path in self._files:
            project_folders.update(parent_folders(path))
        ignored = set(self._repository.ignored()) - project_folders
        return {path for path in ignored if ignored.isdisjoint(parent_folders(path))}

    def _link_target_for_copy(self, link: Path) -> Path:
        """Return where the copy of a symbolic link points. A link into the working tree must point into the copy."""
        target = Path(os.path.realpath(link))
        if target.is_relative_to(self._repository.top):
            return self.top / target.relative_to(self._repository.top)
        return target

"""A copy of the working tree, in which files can be taken back to the base or edited."""

import os
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, suppress
from functools import cached_property
from pathlib import Path

from checks.core.change import ChangedFile
from checks.core.errors import CannotCheck
from checks.core.paths import parent_folders
from checks.core.temporary import temporary_folder
from checks.git.repository import Repository
from checks.git.tree_copy import Budget, Entry, File, Folder, Link, TreeCopy, entries_of

MIB = 1 << 20
ALWAYS_COPIED_BYTES = 4 * MIB
LARGE_FILES_BYTES = 256 * MIB  # for all larger files together
FOLDER_BYTES, FOLDER_ENTRIES = 64 * MIB, 10_000  # for each submodule, and each folder that git ignores
CACHE_BYTES, CACHE_ENTRIES = 4 * MIB, 300  # for each program's folder in the user's cache
_HOME, _TEMP, _CACHE, _MACOS_CACHE = "home", "tmp", ".cache", "Library/Caches"


class ScratchCopy:
    """The copy is made when it is first used. Each `reset` also undoes whatever the code that ran in it has changed."""

    def __init__(self, repository: Repository, files: Iterable[str]) -> None:
        self._repository, self._files = repository, frozenset(files)
        self._prefix = f"copy/{repository.top.name}"
        self._cleanup = ExitStack()
        self._user_folders: dict[str, Entry] = {}

    @cached_property
    def root(self) -> Path:
        """The folder that holds the copy, and the private home and temporary folders of the code that runs in it."""
        return self._cleanup.enter_context(temporary_folder())

    @property
    def top(self) -> Path:
        return self.root / self._prefix

    def private_environment(self) -> dict[str, str]:
        """Returns variables that give a program a private home, cache and temporary folder, after a `reset`."""
        if not self._user_folders:
            self._user_folders = {_TEMP: Folder(), **_private_home()}
        home, temp = self.root / _HOME, str(self.root / _TEMP)
        return {"HOME": str(home), "XDG_CACHE_HOME": str(home / _CACHE), "TMPDIR": temp, "TEMP": temp, "TMP": temp}

    def base_contents(self, files: Iterable[ChangedFile]) -> dict[str, bytes | None]:
        """What to `reset` to take these files back to the base."""
        files = list(files)
        old = [file for file in files if file.old_blob]
        gone = dict.fromkeys(file.path for file in files if file.status in ("added", "renamed"))
        blobs = self._repository.read_blobs([file.old_blob or "" for file in old])
        return gone | {file.old_path or file.path: blob for file, blob in zip(old, blobs, strict=True)}

    def reset(self, edits: Mapping[str, bytes | None]) -> Path:
        """Makes the copy the working tree but for `edits`, in which None stands for no file. Returns its top."""
        entries: dict[str, Entry] = {self._prefix: Folder(), **self._user_folders}
        for path, entry in self._working_tree.items():
            if path not in edits and edits.keys().isdisjoint(parent_folders(path)):
                entries[f"{self._prefix}/{path}"] = entry
        for path, content in edits.items():
            if content is not None:
                entries[f"{self._prefix}/{path}"] = File(self._repository.top / path, content)
        try:
            self._copy.update(entries)
        except OSError as error:
            raise CannotCheck(
                f"Cannot copy the working tree to {self.top}: {error.strerror}.",
                "Point TMPDIR at a folder with room, or pass `--skip analyse proof mutants`.",
            ) from None
        return self.top

    def close(self) -> None:
        self._cleanup.close()

    @cached_property
    def _copy(self) -> TreeCopy:
        return TreeCopy(self.root)

    @cached_property
    def _working_tree(self) -> dict[str, Entry]:
        """The entries that copy the working tree, with the files that git ignores, by repository path."""
        folders = {folder for path in self._files for folder in parent_folders(path)}
        ignored = set(self._repository.ignored()) - folders
        outermost = {path for path in ignored if ignored.isdisjoint(parent_folders(path))}
        large_files = Budget(LARGE_FILES_BYTES)
        entries: dict[str, Entry] = {}
        for path in sorted(self._files | outermost):
            source = self._repository.top / path
            if source.is_symlink() or not source.is_file():
                entries |= entries_of(source, path, Budget(FOLDER_BYTES, FOLDER_ENTRIES))
            elif source.stat().st_size <= ALWAYS_COPIED_BYTES:
                entries[path] = File(source)
            else:
                entries[path] = large_files.entry_for(source)
        for path, entry in entries.items():
            if isinstance(entry, Link) and entry.target.is_symlink():
                entries[path] = Link(self._target_in_copy(entry.target))
        return entries

    def _target_in_copy(self, link: Path) -> Path:
        """A link that stays inside the working tree stays inside the copy."""
        target, original = Path(os.path.realpath(link)), self._repository.top
        return self.top / target.relative_to(original) if target.is_relative_to(original) else target


def _private_home() -> dict[str, Entry]:
    """Returns a home folder of links to the user's files, in which the caches are copies that can be written."""
    home = Path(os.path.expanduser("~"))  # noqa: PTH111 - unlike `Path.home`, it does not fail where there is none
    caches = {_CACHE: Path(os.environ.get("XDG_CACHE_HOME") or home / _CACHE)}
    linked = [home]
    if (home / _MACOS_CACHE).is_dir():
        caches[_MACOS_CACHE] = home / _MACOS_CACHE
        linked.append((home / _MACOS_CACHE).parent)
    entries: dict[str, Entry] = {}
    for folder in linked:
        for child in _children(folder):
            entries[f"{_HOME}/{child.relative_to(home).as_posix()}"] = Link(child)
    for name, cache in caches.items():
        entries[f"{_HOME}/{name}"] = Folder()
        for child in _children(cache):
            entries |= entries_of(child, f"{_HOME}/{name}/{child.name}", Budget(CACHE_BYTES, CACHE_ENTRIES))
    return entries


def _children(folder: Path) -> list[Path]:
    with suppress(OSError):
        return list(folder.iterdir())
    return []

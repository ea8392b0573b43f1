"""Describes a folder tree as *entries*, and makes a real folder match them, whatever was done to it in between.

An entry says what should be at one path: a folder, a symbolic link, or a copy of a file. The scratch copy is restored
after every experiment, so only the paths that differ from their entries are created again.
"""

import os
import shutil
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from checks.core.paths import parent_folders
from checks.core.temporary import make_accessible, remove_tree

_BYTECODE_FOLDER = "__pycache__"
_MAX_REMEMBERED_BYTES = 1024**2


@dataclass(frozen=True)
class Folder:
    pass


@dataclass(frozen=True)
class Link:
    target: Path


@dataclass(frozen=True)
class File:
    source: Path
    content: bytes | None = None
    """If set, this is written instead of the source's content. The file still gets the source's permissions."""
    source_fingerprint: tuple[int, ...] = ()
    """Two entries for one source differ if the source was modified between them."""

    @classmethod
    def copy_of(cls, source: Path, status: os.stat_result) -> "File":
        return cls(source, source_fingerprint=_fingerprint(status))


@dataclass(frozen=True)
class Unmanaged:
    """A folder whose content is left as it is."""


Entry = Folder | Link | File | Unmanaged


@dataclass
class CopyBudget:
    """How much more may be copied. Whatever does not fit becomes a link to the original.

    The sandbox keeps the originals read-only, so code that runs in the copy can read them but not damage them.
    """

    bytes_left: int
    entries_left: int = 0

    def copy_or_link(self, file: Path) -> Entry:
        """Return the entry for a file, and deduct its size if it is to be copied."""
        status = file.stat()
        if status.st_size > self.bytes_left:
            return Link(file)
        self.bytes_left -= status.st_size
        return File.copy_of(file, status)


def entries_to_copy(source_tree: Path, destination: str, budget: CopyBudget) -> dict[str, Entry]:
    """Return the entries that copy a file or folder to `destination`. Shallower paths get the budget first."""
    entries: dict[str, Entry] = {}
    queue = deque([(source_tree, destination)])
    while queue:
        source, path = queue.popleft()
        entries[path] = Link(source)  # this stays if the source is a link, is unreadable, or exceeds the budget
        with suppress(OSError):
            if source.is_symlink():
                continue
            if source.is_file():
                entries[path] = budget.copy_or_link(source)
            elif source.is_dir() and not is_environment(source):
                children = sorted(child for child in source.iterdir() if child.name not in (".git", _BYTECODE_FOLDER))
                if len(children) <= budget.entries_left:
                    budget.entries_left -= len(children)
                    entries[path] = Folder()
                    queue.extend((child, f"{path}/{child.name}") for child in children)
    return entries


def is_environment(folder: Path) -> bool:
    """Return whether a folder holds installed packages: `node_modules`, or a virtual or conda environment."""
    return folder.name == "node_modules" or (folder / "pyvenv.cfg").exists() or (folder / "conda-meta").exists()


@dataclass(frozen=True)
class _CreatedEntry:
    entry: Entry
    fingerprint: tuple[int, ...]
    """The path's `_fingerprint` just after it was created."""


class TreeCopy:
    """A folder that can be made to match a set of entries, again and again.

    This class runs outside the sandbox, and the sandboxed code may have left a link to any place in the folder. So
    nothing here may follow a link that it finds there.
    """

    def __init__(self, root: Path) -> None:
        self._root = root
        self._created: dict[str, _CreatedEntry] = {}

    def update(self, entries: Mapping[str, Entry]) -> None:
        """Make the folder hold exactly `entries`, and the bytecode of the Python files that stayed the same."""
        wanted = dict(entries)
        for folder in {path.rpartition("/")[0] for path in entries}:
            for parent in (folder, *parent_folders(folder)):
                if parent:
                    wanted[parent] = Folder()
        up_to_date = self._remove_outdated("", wanted)
        for path in sorted(wanted.keys() - up_to_date):  # a folder sorts before its content
            # If the source is missing or unreadable, the tests could not read it in the working tree either.
            with suppress(FileNotFoundError, PermissionError):
                self._create(path, wanted[path])

    def current_entries(self, known: Mapping[str, Entry], folder: str = "") -> dict[str, Entry]:
        """Return the entries that would restore the folder as it is now, some time after an `update` with `known`.

        Raise OSError if it has gained something that cannot be restored, such as a socket or a large file.
        """
        entries: dict[str, Entry] = {}
        for item in list(os.scandir(self._root / folder)):
            path = f"{folder}/{item.name}" if folder else item.name
            status = item.stat(follow_symlinks=False)
            created = self._created.get(path)
            if isinstance(known.get(path), Unmanaged):
                entries[path] = Unmanaged()
            elif item.is_dir(follow_symlinks=False):
                if item.name != _BYTECODE_FOLDER:
                    entries |= {path: Folder(), **self.current_entries(known, path)}
            elif created and created.fingerprint == _fingerprint(status):
                entries[path] = created.entry
            elif item.is_file(follow_symlinks=False) and status.st_size <= _MAX_REMEMBERED_BYTES:
                entries[path] = File(Path(item.path), Path(item.path).read_bytes())
                self._created[path] = _CreatedEntry(entries[path], _fingerprint(status))
            else:
                raise OSError(f"{item.path} cannot be restored")
        return entries

    def _remove_outdated(self, folder: str, wanted: Mapping[str, Entry]) -> set[str]:
        """Remove whatever below `folder` differs from `wanted`, and return the paths that are already right."""
        up_to_date = set()
        make_accessible(self._root / folder)
        for item in list(os.scandir(self._root / folder)):
            path = f"{folder}/{item.name}" if folder else item.name
            if isinstance(wanted.get(path), Unmanaged) and item.is_dir(follow_symlinks=False):
                up_to_date.add(path)
            elif not item.is_dir(follow_symlinks=False):
                if self._is_up_to_date(path, item, wanted.get(path)):
                    up_to_date.add(path)
                else:
                    (self._root / path).unlink()
            elif isinstance(wanted.get(path), Folder):
                up_to_date.add(path)
                up_to_date |= self._remove_outdated(path, wanted)
            elif item.name != _BYTECODE_FOLDER:
                remove_tree(self._root / path)
        return up_to_date

    def _is_up_to_date(self, path: str, item: os.DirEntry[str], wanted: Entry | None) -> bool:
        """Return whether a file or link was created from the `wanted` entry, and has not been touched since."""
        if item.is_symlink() and path.endswith(".py"):
            # The link's target may have been edited. Creating the link again drops the module's bytecode.
            return False
        created = self._created.get(path)
        if created is None or created.entry != wanted:
            return False
        return created.fingerprint == _fingerprint(item.stat(follow_symlinks=False))

    def _create(self, path: str, entry: Entry) -> None:
        destination = self._root / path
        if path.endswith(".py"):
            _remove_bytecode(destination)
        match entry:
            case Folder() | Unmanaged():
                destination.mkdir()
            case Link(target):
                destination.symlink_to(target, target_is_directory=target.is_dir())
            case File(source, content=None):
                shutil.copy2(source, destination)
            case File(source, content=bytes(content)):
                destination.write_bytes(content)
                if source.is_file():
                    shutil.copymode(source, destination)
        self._created[path] = _CreatedEntry(entry, _fingerprint(destination.lstat()))


def _remove_bytecode(module: Path) -> None:
    """Bytecode records its source's modification time only to the second, so Python could miss a quick edit."""
    folder = module.parent / _BYTECODE_FOLDER
    if folder.is_symlink() or not folder.is_dir():
        return
    try:
        for bytecode in folder.iterdir():
            if bytecode.name.startswith(f"{module.stem}."):
                bytecode.unlink()
    except OSError:  # the tests have tampered with the folder
        remove_tree(folder)


def _fingerprint(status: os.stat_result) -> tuple[int, ...]:
    """Return the parts of a file's status that change when it is written to, replaced or given other permissions."""
    return status.st_ino, status.st_mode, status.st_size, status.st_mtime_ns, status.st_ctime_ns

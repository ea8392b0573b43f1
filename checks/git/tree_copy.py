"""Keeps a folder equal to a list of entries, whatever the code that ran in the folder did to it."""

import os
import shutil
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from checks.core.paths import parent_folders
from checks.core.temporary import make_accessible, remove_tree

_BYTECODE = "__pycache__"


@dataclass(frozen=True)
class Folder:
    pass


@dataclass(frozen=True)
class Link:
    target: Path


@dataclass(frozen=True)
class File:
    source: Path
    content: bytes | None = None  # in place of the source's content


Entry = Folder | Link | File


@dataclass
class Budget:
    """How much more may be copied. Whatever does not fit becomes a link, which the sandbox keeps read-only."""

    bytes: int
    entries: int = 0

    def entry_for(self, file: Path) -> Entry:
        size = file.stat().st_size
        if size > self.bytes:
            return Link(file)
        self.bytes -= size
        return File(file)


def entries_of(folder: Path, path: str, budget: Budget) -> dict[str, Entry]:
    """Returns the entries that copy `folder` to `path`. The levels nearest its top get the budget first."""
    entries: dict[str, Entry] = {}
    queue = deque([(folder, path)])
    while queue:
        source, target = queue.popleft()
        entries[target] = Link(source)
        with suppress(OSError):  # what cannot be read stays a link
            if source.is_symlink():
                continue
            if source.is_file():
                entries[target] = budget.entry_for(source)
            elif source.is_dir() and not is_environment(source):
                children = sorted(child for child in source.iterdir() if child.name not in (".git", _BYTECODE))
                if len(children) <= budget.entries:
                    budget.entries -= len(children)
                    entries[target] = Folder()
                    queue.extend((child, f"{target}/{child.name}") for child in children)
    return entries


def is_environment(folder: Path) -> bool:
    return folder.name == "node_modules" or (folder / "pyvenv.cfg").exists() or (folder / "conda-meta").exists()


class TreeCopy:
    """Nothing here follows a link, because `checks` itself is not in the sandbox."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._created: dict[str, tuple[Entry, tuple[int, ...]]] = {}  # each with its fingerprint at that time

    def update(self, entries: Mapping[str, Entry]) -> None:
        """Makes the folder hold exactly `entries`, and the bytecode of the Python files that stayed the same."""
        wanted = dict(entries)
        for path in entries:
            wanted.update(dict.fromkeys(filter(None, parent_folders(path)), Folder()))
        intact = self._remove_unwanted("", wanted)
        for path in sorted(wanted.keys() - intact):
            with suppress(FileNotFoundError, PermissionError):  # the tests could not read the source either
                self._create(path, wanted[path])

    def _remove_unwanted(self, folder: str, wanted: Mapping[str, Entry]) -> set[str]:
        """Returns the paths below `folder` that are already as they should be."""
        intact = set()
        make_accessible(self._root / folder)
        for item in list(os.scandir(self._root / folder)):
            path = f"{folder}/{item.name}" if folder else item.name
            if item.is_dir(follow_symlinks=False):
                if isinstance(wanted.get(path), Folder):
                    intact.add(path)
                    intact |= self._remove_unwanted(path, wanted)
                elif item.name != _BYTECODE:
                    remove_tree(self._root / path)
            elif self._created.get(path) == (wanted.get(path), _fingerprint(item.stat(follow_symlinks=False))):
                # A linked module's target may be edited, so it is created again, which drops its bytecode.
                if item.is_symlink() and path.endswith(".py"):
                    (self._root / path).unlink()
                else:
                    intact.add(path)
            else:
                (self._root / path).unlink()
        return intact

    def _create(self, path: str, entry: Entry) -> None:
        target = self._root / path
        if path.endswith(".py"):  # bytecode knows its source's time only to the second
            remove_tree(target.parent / _BYTECODE)
        match entry:
            case Folder():
                target.mkdir()
            case Link(destination):
                target.symlink_to(destination, destination.is_dir())
            case File(source, None):
                shutil.copy2(source, target)
            case File(source, bytes(content)):
                target.write_bytes(content)
                if source.is_file():
                    shutil.copymode(source, target)
        self._created[path] = entry, _fingerprint(target.lstat())


def _fingerprint(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_mode, status.st_size, status.st_mtime_ns, status.st_ctime_ns

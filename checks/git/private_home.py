"""Describes a private home folder for the code that runs in the scratch copy.

Tests read the user's settings from the home folder, and many libraries write to the user's cache. So the private home
consists of links to the user's files, which the sandbox keeps read-only, and of writable copies of the caches.
"""

import os
from pathlib import Path

from checks.git.tree_copy import CopyBudget, Entry, Folder, Link, entries_to_copy

CACHE_FOLDER = ".cache"
_MACOS_LIBRARY_FOLDER = "Library"
_MACOS_CACHE_FOLDER = "Library/Caches"
# These limits apply to each program's folder in the user's cache. The rest of that folder is linked.
_MAX_CACHE_BYTES = 4 * 1024**2
_MAX_CACHE_ENTRIES = 300


def private_home_entries(destination: str) -> dict[str, Entry]:
    """Return the entries that create a private home folder at `destination`."""
    home = Path(os.path.expanduser("~"))  # noqa: PTH111 - unlike `Path.home`, this works if the user has no home
    linked_folders = [home]
    caches = {CACHE_FOLDER: Path(os.environ.get("XDG_CACHE_HOME") or home / CACHE_FOLDER)}
    if (home / _MACOS_CACHE_FOLDER).is_dir():
        linked_folders.append(home / _MACOS_LIBRARY_FOLDER)
        caches[_MACOS_CACHE_FOLDER] = home / _MACOS_CACHE_FOLDER

    entries: dict[str, Entry] = {}
    for folder in linked_folders:
        for child in _children(folder):
            entries[f"{destination}/{child.relative_to(home).as_posix()}"] = Link(child)
    for name, cache in caches.items():
        entries[f"{destination}/{name}"] = Folder()
        for child in _children(cache):
            budget = CopyBudget(_MAX_CACHE_BYTES, _MAX_CACHE_ENTRIES)
            entries |= entries_to_copy(child, f"{destination}/{name}/{child.name}", budget)
    return entries


def _children(folder: Path) -> list[Path]:
    """Return what a folder holds, or nothing if it is missing or unreadable."""
    try:
        return list(folder.iterdir())
    except OSError:
        return []

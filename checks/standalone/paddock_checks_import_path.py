"""Sets up the import path of an overlay environment as its Python starts. checks/runner/overlay.py installs this.

It runs on the project's Python, which may be as old as 3.8.
"""

from __future__ import annotations

import site
import sys
from importlib.machinery import ModuleSpec, PathFinder

# This entry of `sys.path` stands for the source roots. No such folder exists.
_SOURCE_ROOTS_ENTRY = __file__ + ".source-roots"


class _SourceRootsFinder:
    """Finds top-level modules in the source roots. The import system calls this a path entry finder."""

    def __init__(self, roots: list[str]) -> None:
        self._roots = roots

    def find_spec(self, name: str, target: object = None) -> ModuleSpec | None:
        return PathFinder.find_spec(name, self._roots)

    def path_hook(self, entry: str) -> _SourceRootsFinder:
        if entry != _SOURCE_ROOTS_ENTRY:
            raise ImportError(entry)
        return self


def set_up(package_folders: list[str], working_tree_folders: list[str], hidden_roots: list[str]) -> None:
    """Add the real environment's packages, except for the folders of the working tree that it refers to."""
    for folder in package_folders:
        site.addsitedir(folder)
    sys.path[:] = [entry for entry in sys.path if entry not in working_tree_folders]
    if hidden_roots and _SOURCE_ROOTS_ENTRY not in sys.path:
        sys.path_hooks.insert(0, _SourceRootsFinder(hidden_roots).path_hook)
        sys.path.insert(0, _SOURCE_ROOTS_ENTRY)

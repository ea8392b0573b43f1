"""Finds changed source files that are newer than the extension modules and shared libraries built from them.

`checks` does not build the project, so in that case the tests ran the old code. It does not read build files either:
it guesses from file names which binary a source file is part of, and compares their modification times.
"""

import os
import posixpath
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from checks.core.languages import is_compiled
from checks.git.repository import Repository
from checks.git.tree_copy import is_environment
from checks.python.project import Project

_EXTENSION_SUFFIXES = (".so", ".pyd")
_BINARY_SUFFIXES = (*_EXTENSION_SUFFIXES, ".dylib", ".dll")


@dataclass(frozen=True)
class StaleBuild:
    source: str
    """The path of the changed file."""
    binary: Path
    """The newest binary that may have been built from that file. It is older than the file."""


def find_stale_builds(
    changed_paths: Iterable[str], imported_extensions: Mapping[str, Path], project: Project, repository: Repository
) -> list[StaleBuild]:
    """Return the changed files whose build is out of date. Call this after the tests, since some builds run on import.

    `imported_extensions` has the file of each extension module that the tests imported, by the module's name.
    """
    sources = []
    for path in changed_paths:
        if path in project.files and project.contains(path) and not project.is_test(path):
            sources.append(path)

    binaries_by_source = {path: _extensions_beside(project.top / path) for path in sources if path.endswith(".py")}
    compiled_sources = [path for path in sources if is_compiled(path) and path not in project.docs]
    if compiled_sources:
        untracked_binaries = list(_untracked_binaries(repository))
        imported_binaries = _own_extensions(imported_extensions, compiled_sources, project)
        for path in compiled_sources:
            binaries_by_source[path] = _binaries_built_from(path, imported_binaries, untracked_binaries)

    stale_builds = []
    for source, binaries in binaries_by_source.items():
        existing_binaries = [binary for binary in binaries if binary.is_file()]
        source_file = project.top / source
        if not existing_binaries or not source_file.exists():
            continue
        newest_binary = max(existing_binaries, key=_modification_time)
        if _modification_time(newest_binary) < _modification_time(source_file):
            stale_builds.append(StaleBuild(source, newest_binary))
    return stale_builds


def _extensions_beside(python_file: Path) -> list[Path]:
    """Return what mypyc or Cython built from a Python file. Python imports that instead of the file."""
    return [path for path in python_file.parent.glob(f"{python_file.stem}.*") if path.suffix in _EXTENSION_SUFFIXES]


def _binaries_built_from(source: str, imported_binaries: list[Path], untracked_binaries: list[Path]) -> list[Path]:
    """Return the binaries named after `source`, preferably imported ones. If there are none, it may be part of any."""
    name = _base_name(source)
    binary_names = (name, f"lib{name}", f"_{name}")
    for binaries in (imported_binaries, untracked_binaries):
        matching = [binary for binary in binaries if _base_name(binary.name) in binary_names]
        if matching:
            return matching
    return imported_binaries + untracked_binaries


def _own_extensions(imported_extensions: Mapping[str, Path], sources: list[str], project: Project) -> list[Path]:
    """Return the imported extension modules that belong to the project, wherever they are installed."""
    top_level_names = {_base_name(path) for path in sources}  # an extension module need not be in a package
    for path in project.files:
        package = project.module_name(path) if path.endswith("/__init__.py") else None
        if package:
            top_level_names.add(package.partition(".")[0])
    top_level_names -= sys.stdlib_module_names
    return [file for module, file in imported_extensions.items() if module.partition(".")[0] in top_level_names]


def _untracked_binaries(repository: Repository) -> Iterator[Path]:
    """Yield the binaries that git does not track. A tracked file's time says only when it was checked out."""
    for name in (*repository.ignored(), *repository.untracked):
        path = repository.top / name
        if name.endswith(_BINARY_SUFFIXES):
            yield path
        yield from _binaries_in_folder(path)


def _binaries_in_folder(top: Path) -> Iterator[Path]:
    """Yield the binaries in and below a folder, except those in virtual environments."""
    for folder, subfolders, file_names in os.walk(top):
        if is_environment(Path(folder)):
            subfolders.clear()
            continue
        for file_name in file_names:
            if file_name.endswith(_BINARY_SUFFIXES):
                yield Path(folder, file_name)


def _base_name(path: str) -> str:
    """Return a file's name without any suffix: `_fast` for `pkg/_fast.abi3.so`."""
    return posixpath.basename(path).partition(".")[0]


def _modification_time(path: Path) -> int:
    return path.stat().st_mtime_ns

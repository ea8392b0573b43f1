"""Finds changed source files that are newer than the extension modules and libraries built from them."""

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

_BINARY_SUFFIXES = (".so", ".pyd", ".dylib", ".dll")


@dataclass(frozen=True)
class StaleBuild:
    source: str
    product: Path


def find_stale_builds(
    changed: Iterable[str], imported: Mapping[str, Path], project: Project, repository: Repository
) -> list[StaleBuild]:
    """`imported` has the file of each extension module that the tests imported, by the module's name.

    Call this after the tests, since some projects build on import.
    """
    sources = [
        path for path in changed if path in project.files and project.contains(path) and not project.is_test(path)
    ]
    products = {path: _compiled_module(project.top / path) for path in sources if path.endswith(".py")}
    if compiled := [path for path in sources if is_compiled(path) and path not in project.docs]:
        in_tree = list(_binaries_in_tree(repository))
        in_use = _own_extensions(imported, compiled, project)
        products |= {path: _products_of(path, in_use, in_tree) for path in compiled}
    stale = []
    for source, candidates in products.items():
        newest = max(filter(Path.is_file, candidates), key=_modified, default=None)
        if newest and (project.top / source).exists() and _modified(newest) < _modified(project.top / source):
            stale.append(StaleBuild(source, newest))
    return stale


def _compiled_module(source: Path) -> list[Path]:
    """Returns what mypyc or Cython built from a Python file. Python imports that in place of the source."""
    return [path for path in source.parent.glob(f"{source.stem}.*") if path.suffix in (".so", ".pyd")]


def _products_of(source: str, in_use: list[Path], in_tree: list[Path]) -> list[Path]:
    """Returns the binaries that are named after `source`. If there are none, it may be part of any binary."""
    name = _stem(source)
    for binaries in (in_use, in_tree):
        if named := [path for path in binaries if _stem(path.name) in (name, f"lib{name}", f"_{name}")]:
            return named
    return in_use + in_tree


def _own_extensions(imported: Mapping[str, Path], sources: list[str], project: Project) -> list[Path]:
    """Returns the imported extension modules that belong to the project, wherever they are installed."""
    packages = {_stem(path) for path in sources}
    for path in project.files:
        if path.endswith("/__init__.py") and (module := project.module_name(path)):
            packages.add(module.partition(".")[0])
    packages -= sys.stdlib_module_names
    return [file for module, file in imported.items() if module.partition(".")[0] in packages]


def _binaries_in_tree(repository: Repository) -> Iterator[Path]:
    """Yields the binaries that git does not track. The time of a tracked file is only that of its checkout."""
    for name in (*repository.ignored(), *repository.untracked):
        path = repository.top / name
        if name.endswith(_BINARY_SUFFIXES):
            yield path
        for folder, subfolders, files in os.walk(path):
            if is_environment(Path(folder)):
                subfolders.clear()
            else:
                yield from (Path(folder, file) for file in files if file.endswith(_BINARY_SUFFIXES))


def _stem(path: str) -> str:
    return posixpath.basename(path).partition(".")[0]


def _modified(path: Path) -> int:
    return path.stat().st_mtime_ns

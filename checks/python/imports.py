"""The import graph, which says which of the project's files each test file may load, directly or indirectly.

The graph errs towards too many edges, because a needless edge only makes a test run. A module whose name is nowhere in
the source cannot be seen. standalone/paddock_checks_references.py finds the names, and this module resolves them.
"""

import posixpath
from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

from checks.core.paths import is_within, join_paths, parent_folders
from checks.python.parser import SourceParser
from checks.python.project import Project
from checks.standalone.paddock_checks_references import References, extract_references, extract_text_references


@dataclass(frozen=True)
class ImportChain:
    """The shortest chain of imports from some file to `target`."""

    target: str
    length: int = 0
    """The number of imports in the chain, which is 0 for the target itself."""
    first_import: str | None = None
    target_is_unparsed: bool = False
    """The target is not a file that was asked about, but a file that cannot be parsed and so may import one."""


class ImportGraph:
    """Only the files that the tests can reach are read, and not before the graph is first used."""

    def __init__(self, project: Project, parser: SourceParser, deleted_paths: Collection[str] = ()) -> None:
        """`deleted_paths` are files that the change deleted or renamed. Whatever still imports one is affected too."""
        self._project = project
        self._parser = parser
        self._deleted_paths = deleted_paths

    @cached_property
    def imports(self) -> dict[str, set[str]]:
        """The files that each reachable file imports directly."""
        return {path: file.imports for path, file in self._files.items()}

    @cached_property
    def program_starters(self) -> set[str]:
        """The test code that starts other programs, which may run any file."""
        starters = set()
        for path, file in self._files.items():
            if file.references.starts_programs and self._project.is_test(path):
                starters.add(path)
        return starters

    @cached_property
    def folder_listers(self) -> set[str]:
        """The code that lists folders, and so notices when a file is added or deleted."""
        return {path for path, file in self._files.items() if file.references.lists_folders}

    def importers(self, paths: Iterable[str]) -> dict[str, ImportChain]:
        """Return `paths` and every file that may import one of them, however indirectly."""
        chains = {path: ImportChain(path) for path in paths}
        if not chains:
            return chains
        self._add_importers(chains, list(chains))

        unparsed = [path for path in self._unparsed if path not in chains]
        chains.update({path: ImportChain(path, target_is_unparsed=True) for path in unparsed})
        self._add_importers(chains, unparsed)
        return chains

    def modules_reading(self, path: str) -> list[str]:
        """Return the modules that may read a file such as a template or a C source: the nearest ones above it."""
        if posixpath.basename(path).startswith("README"):
            return []
        for folder in parent_folders(path):
            if is_within(self._project.root, folder):
                break  # the project's top folder holds all kinds of files, so lying beside a module means nothing there
            if folder in self._source_modules_by_folder:
                return self._source_modules_by_folder[folder]
        return []

    def _add_importers(self, chains: dict[str, ImportChain], targets: list[str]) -> None:
        """Search breadth first, so that each file gets its shortest chain."""
        queue = deque(targets)
        while queue:
            path = queue.popleft()
            chain = chains[path]
            for importer in self._direct_importers.get(path, ()):
                if importer not in chains:
                    chains[importer] = ImportChain(chain.target, chain.length + 1, path, chain.target_is_unparsed)
                    queue.append(importer)

    @cached_property
    def _direct_importers(self) -> dict[str, list[str]]:
        importers = defaultdict(list)
        for importer in sorted(self.imports):
            for path in self.imports[importer]:
                importers[path].append(importer)
        return importers

    @cached_property
    def _unparsed(self) -> list[str]:
        return sorted(path for path, file in self._files.items() if file.is_unparsed)

    @cached_property
    def _source_modules_by_folder(self) -> dict[str, list[str]]:
        package_files = {path for path in self._project.files if path.endswith("/__init__.py")}
        modules = defaultdict(list)
        for path in sorted(package_files.union(self.imports)):
            if path.endswith(".py") and not self._project.is_test(path):
                modules[posixpath.dirname(path)].append(path)
        return modules

    @cached_property
    def _files(self) -> dict[str, "_File"]:
        """Every file that the tests can reach. They are parsed in batches, one for each level of imports."""
        project = self._project
        index = _ModuleIndex(project, self._deleted_paths)
        plugins = set(index.files_named(project.plugins))
        files: dict[str, _File] = {}
        pending = set(project.collected_files)
        with self._parser.cached_on_disk(extract_references):
            while pending:
                batch = self._read_files(sorted(pending))
                for path, file in batch.items():
                    file.imports.update(index.files_loaded_by(path, file.references))
                    if path in project.collected_files:  # pytest loads these before the test file
                        file.imports.update(index.conftests_above(path), plugins)
                    pending |= file.imports
                files.update(batch)
                pending = {path for path in pending if path not in files}
        return files

    def _read_files(self, paths: list[str]) -> dict[str, "_File"]:
        sources = {path: self._project.source(path) for path in paths}
        modules = [path for path in paths if path.endswith(".py")]
        extracted = self._parser.extract_all(extract_references, [sources[path] for path in modules])
        parsed = dict(zip(modules, extracted, strict=True))

        files = {}
        for path, source in sources.items():
            references = parsed.get(path)
            is_unparsed = path in parsed and references is None
            files[path] = _File(references or extract_text_references(source), is_unparsed)
        return files


@dataclass(frozen=True)
class _File:
    references: References
    is_unparsed: bool
    """The file is Python that cannot be parsed, so `references` is a guess, and it may import any other file too."""
    imports: set[str] = field(default_factory=set)


class _ModuleIndex:
    """Finds the project's Python files by the names under which they can be imported or started."""

    def __init__(self, project: Project, deleted_paths: Collection[str]) -> None:
        self._project = project
        self._paths = {path for path in (*project.files, *deleted_paths) if path.endswith(".py")}
        self._files_by_module: dict[str, list[str]] = defaultdict(list)
        self._submodules: dict[str, set[str]] = defaultdict(set)
        self._scripts_by_file_name: dict[str, list[str]] = defaultdict(list)
        for path in self._paths:
            if not project.is_test(path) and not path.endswith("__init__.py"):
                self._scripts_by_file_name[posixpath.basename(path)].append(path)
            for name in self._importable_names(path):
                self._files_by_module[name].append(path)
                self._submodules[name.rpartition(".")[0]].add(name)

    def files_loaded_by(self, path: str, references: References) -> set[str]:
        names = {_dotted_name(path)}  # importing a module also runs the `__init__.py` of each package above it
        folder = posixpath.dirname(path)
        names.update(_absolute_name(module, folder) for module in references.modules)
        for package in references.star_imports:
            names.update(self._submodules.get(_absolute_name(package, folder), ()))
        for package in references.packages:
            names.update(self._all_submodules(_absolute_name(package, folder)))

        files = set(self.files_named(names))
        for script in references.scripts:
            files.update(self._scripts_by_file_name.get(script, ()))
        return files

    def files_named(self, dotted_names: Iterable[str]) -> Iterator[str]:
        """Yield the file of each name and of each of its prefixes: `a.b.c`, `a.b` and `a`."""
        for name in dotted_names:
            while name:
                yield from self._files_by_module.get(name, ())
                name = name.rpartition(".")[0]

    def conftests_above(self, path: str) -> list[str]:
        candidates = [posixpath.join(folder, "conftest.py") for folder in parent_folders(path)]
        return [candidate for candidate in candidates if candidate in self._paths]

    def _all_submodules(self, package: str) -> Iterator[str]:
        for name in self._submodules.get(package, ()):
            if name != package:
                yield name
                yield from self._all_submodules(name)

    def _importable_names(self, path: str) -> set[str]:
        """Return the file's dotted name from each folder that may be on the import path."""
        roots = {"", self._project.root, *self._project.source_roots}
        for folder in parent_folders(path):
            if posixpath.join(folder, "__init__.py") not in self._paths:
                roots.add(folder)  # pytest adds the folder above a file's outermost package
                break
        return {_dotted_name(path.removeprefix(root).lstrip("/")) for root in roots if is_within(path, root)}


def _absolute_name(name: str, folder: str) -> str:
    """Resolve a relative name such as `..cart` for a file in `folder`. The result starts at the repository's top."""
    rest = name.lstrip(".")
    leading_dots = len(name) - len(rest)
    if not leading_dots:
        return name
    return _dotted_name(join_paths(folder, "../" * (leading_dots - 1) + rest))


def _dotted_name(path: str) -> str:
    """Return `shop.cart` for `shop/cart.py`, and `shop` for `shop/__init__.py`."""
    parts = path.removesuffix(".py").split("/")
    if parts[-1] == "__init__":
        parts.pop()
    return ".".join(parts)

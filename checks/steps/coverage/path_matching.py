"""Matches the file names in a coverage report, which may come from another machine, to the repository's files."""

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property

from checks.core.coverage import RawReport
from checks.core.paths import join_paths, parent_folders
from checks.python.project import Project

_OUTSIDE = re.compile(r"/|\w:/|\.\./")
_INSTALLED = re.compile(r".*/(?:site|dist)-packages/")


class FileIndex:
    """The repository's files, indexed in the ways in which reports name them."""

    def __init__(self, project: Project) -> None:
        self.project = project

    def ending_with(self, suffix: str) -> list[str]:
        """Return the files whose path ends with the whole path segments `suffix`."""
        return self._by_suffix.get(suffix, [])

    @cached_property
    def go_modules(self) -> list[tuple[str, str]]:
        """The import path and the folder of each Go module."""
        modules = []
        for path in self.ending_with("go.mod"):
            for line in self.project.source(path).splitlines():
                words = line.split()
                if len(words) >= 2 and words[0] == "module":
                    modules.append((words[1].strip('"'), posixpath.dirname(path)))
        return modules

    @cached_property
    def _by_suffix(self) -> dict[str, list[str]]:
        index = defaultdict(list)
        for path in sorted(self.project.files):
            for suffix in _suffixes(path):
                index[suffix].append(path)
        return index


class FileMatcher:
    """Matches the names in one report. `report_folder` is the folder of the repository in which the report lies."""

    def __init__(self, index: FileIndex, report: RawReport, report_folder: str) -> None:
        project = index.project
        self._index = index
        self._files = project.files
        self._top = project.top.as_posix() + "/"
        self._declared_roots = [_clean(root) for root in report.roots]
        self._enclosing_folders = [report_folder, *parent_folders(report_folder)]
        self._package = self._find_package([_clean(name) for name, _ in (*report.files, *report.traces)])

    def candidates(self, name: str) -> list[str]:
        """Return the files that `name` may mean. More than one is an ambiguity."""
        name = _clean(name)
        if name.endswith(".go") and (found := self._by_go_import_path(name)) is not None:
            return self._nearest(found)
        if name.startswith("../") and (path := join_paths(self._package, name)) in self._files:
            return [path]
        if _OUTSIDE.match(name):
            return self._by_root(name)

        full_names = [_clean(posixpath.join(root, name)) for root in self._declared_roots]
        found = sorted({path for full_name in full_names for path in self._by_root(full_name)})
        if found:
            return found
        if self._package:
            # A file that the package lacks, such as a generated one, is not its namesake in another package.
            path = join_paths(self._package, name)
            return [path] if path in self._files else []
        return self._nearest(self._by_root(name) or self._index.ending_with(name))

    def _find_package(self, names: Sequence[str]) -> str:
        """Return the folder that the report's names are relative to, or "" for the top or where that is unknown.

        Of the folders that hold the most of the named files, that is the nearest one around the report. For a report
        that was moved out of its package, it is the only folder that holds them all.
        """
        files_held: Counter[str] = Counter()
        recognised = []
        for name in dict.fromkeys(names):
            if suffix := self._known_suffix(name):
                recognised.append(name)
                files_held.update(path.removesuffix(suffix).rstrip("/") for path in self._index.ending_with(suffix))
        most = max(files_held.values(), default=0)
        best = [folder for folder, count in files_held.items() if count == most]
        for folder in self._enclosing_folders:
            if folder in best:
                return folder
        if len(best) == 1 and most == len(recognised) and not any(map(_OUTSIDE.match, recognised)):
            return best[0]
        return ""

    def _known_suffix(self, name: str) -> str | None:
        """Return the end of `name` that some file's path ends with. Only another machine's folders may be dropped."""
        if name.startswith(self._top) or _INSTALLED.match("/" + name):
            return None
        suffixes = _suffixes(name) if _OUTSIDE.match(name) else [name]
        return next((suffix for suffix in suffixes if self._index.ending_with(suffix)), None)

    def _nearest(self, paths: list[str]) -> list[str]:
        """Narrow several files down to those of the nearest folder around the report that holds any of them."""
        for folder in filter(None, self._enclosing_folders):
            if inside := [path for path in paths if path.startswith(folder + "/")]:
                return inside
        return paths

    def _by_go_import_path(self, name: str) -> list[str] | None:
        """Return the files that an import path means, or None if `name` is not an import path."""
        modules = self._index.go_modules
        paths = {
            join_paths(folder, name.removeprefix(module + "/"))
            for module, folder in modules
            if name.startswith(module + "/")
        }
        if found := sorted(paths & self._files):
            return found
        first_segment = name.partition("/")[0]
        starts_with_host = "/" in name and "." in first_segment.strip(".")
        if modules and starts_with_host and not self._index.ending_with(name):
            return []  # the file belongs to a dependency
        return None

    def _by_root(self, name: str) -> list[str]:
        """Return the files that the longest possible end of `name` means, read from a package or a source root."""
        if name.startswith(self._top) and (inside := name.removeprefix(self._top)) in self._files:
            return [inside]
        if installed := _INSTALLED.match("/" + name):  # only a whole import path can be one of ours
            import_path = ("/" + name)[installed.end() :]
            return self._under_a_root(import_path) or (
                self._index.ending_with(import_path) if "/" in import_path else []
            )
        # A bare file name says too little, unless the folders before it were plainly another machine's.
        for suffix in _suffixes(name):
            if (suffix == name or "/" in suffix or _OUTSIDE.match(name)) and (found := self._under_a_root(suffix)):
                return found
        return []

    def _under_a_root(self, name: str) -> list[str]:
        project = self._index.project
        for folder in (self._package or project.root, project.root, ""):
            if (path := join_paths(folder, name)) in self._files:
                return [path]
        paths = dict.fromkeys(join_paths(root, name) for root in project.source_roots)
        return [path for path in paths if path in self._files]


def _clean(name: str) -> str:
    return posixpath.normpath(name.replace("\\", "/"))


def _suffixes(path: str) -> Iterator[str]:
    """Yield `a/b/c`, `b/c` and `c` for `a/b/c`."""
    while path:
        yield path
        path = path.partition("/")[2]

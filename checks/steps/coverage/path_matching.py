"""Matches the file names in a coverage report to the repository's files.

In this module, a *name* is what a report calls a file, and a *path* is a file's path from the top of the repository.
A report may come from another machine or from one package of a monorepo, so the path `svc/src/pkg/a.py` may have any
of these names: `pkg/a.py`, `src/pkg/a.py`, `/ci/build/svc/src/pkg/a.py` or `/env/lib/site-packages/pkg/a.py`.
"""

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from checks.core.coverage import ParsedReport
from checks.core.paths import join_paths, parent_folders
from checks.python.project import Project

_ABSOLUTE_OR_PARENT_PREFIX = re.compile(r"/|\w:/|\.\./")  # the start of `/ci/a.py`, `D:/ci/a.py` or `../a.py`
# Matches `/env/lib/site-packages/pkg/a.py`, whose `import_path` is `pkg/a.py`.
_INSTALLED_FILE = re.compile(r"(?:.*/)?(?:site|dist)-packages/(?P<import_path>.*)")


@dataclass(frozen=True)
class GoModule:
    import_path: str
    folder: str


class FileIndex:
    """The repository's files, indexed in the ways in which reports name them."""

    def __init__(self, project: Project) -> None:
        self.project = project

    def ending_with(self, suffix: str) -> list[str]:
        """Return the paths that end with `suffix`, which consists of whole path segments."""
        return self._paths_by_suffix.get(suffix, [])

    @cached_property
    def go_modules(self) -> list[GoModule]:
        """The modules that the repository's `go.mod` files declare, in lines such as `module example.com/shop`."""
        modules = []
        for path in self.ending_with("go.mod"):
            for line in self.project.source(path).splitlines():
                words = line.split()
                if len(words) >= 2 and words[0] == "module":
                    modules.append(GoModule(import_path=words[1].strip('"'), folder=posixpath.dirname(path)))
        return modules

    @cached_property
    def _paths_by_suffix(self) -> dict[str, list[str]]:
        paths_by_suffix = defaultdict(list)
        for path in sorted(self.project.files):
            for suffix in _suffixes(path):
                paths_by_suffix[suffix].append(path)
        return paths_by_suffix


class FileMatcher:
    """Matches the names in one report. `report_folder` is the folder of the repository in which the report lies."""

    def __init__(self, index: FileIndex, report: ParsedReport, report_folder: str) -> None:
        self._index = index
        self._project = index.project
        self._files = index.project.files
        self._repository_prefix = index.project.top.as_posix() + "/"
        self._source_folders = [_normalise(folder) for folder in report.source_folders]
        self._folders_around_report = [report_folder, *parent_folders(report_folder)]
        self._package_folder = self._find_package_folder([_normalise(name) for name in report.file_names])

    def candidates(self, name: str) -> list[str]:
        """Return the paths that `name` may mean. If there are several, the name is ambiguous."""
        name = _normalise(name)
        if name.endswith(".go"):
            go_paths = self._match_go_import_path(name)
            if go_paths is not None:
                return self._nearest_to_report(go_paths)
        if name.startswith("../"):
            path = join_paths(self._package_folder, name)
            if path in self._files:
                return [path]
        if _has_outside_prefix(name):
            return self._match_longest_suffix(name)
        return self._match_relative_name(name)

    def _match_relative_name(self, name: str) -> list[str]:
        paths: set[str] = set()
        for folder in self._source_folders:
            full_name = _normalise(posixpath.join(folder, name))
            paths.update(self._match_longest_suffix(full_name))
        if paths:
            return sorted(paths)
        if self._package_folder:
            # A file that the package lacks, such as a generated one, must not match a file in another package.
            path = join_paths(self._package_folder, name)
            return [path] if path in self._files else []
        return self._nearest_to_report(self._match_longest_suffix(name) or self._index.ending_with(name))

    def _match_longest_suffix(self, name: str) -> list[str]:
        """Drop leading folders from `name` until the rest is a file in the package, the project or a source root."""
        if name.startswith(self._repository_prefix):
            path = name.removeprefix(self._repository_prefix)
            if path in self._files:
                return [path]
        installed_file = _INSTALLED_FILE.match(name)
        if installed_file:
            return self._match_installed_file(installed_file["import_path"])
        for suffix in _suffixes(name):
            # A bare file name says too little, unless the dropped folders were clearly those of another machine.
            is_bare_file_name = "/" not in suffix and suffix != name
            if is_bare_file_name and not _has_outside_prefix(name):
                break
            paths = self._find_under_roots(suffix)
            if paths:
                return paths
        return []

    def _match_installed_file(self, import_path: str) -> list[str]:
        """Match a file in `site-packages`. No folder is dropped from its import path, as it may be a library's."""
        paths = self._find_under_roots(import_path)
        if not paths and "/" in import_path:
            return self._index.ending_with(import_path)
        return paths

    def _find_under_roots(self, name: str) -> list[str]:
        """Look for `name` in the package, in the project's folder, at the top, and then in every source root."""
        project = self._project
        for folder in (self._package_folder or project.root, project.root, ""):
            path = join_paths(folder, name)
            if path in self._files:
                return [path]
        paths = dict.fromkeys(join_paths(root, name) for root in project.source_roots)
        return [path for path in paths if path in self._files]

    def _match_go_import_path(self, name: str) -> list[str] | None:
        """Return the paths that a Go import path may mean, or None if `name` is not an import path."""
        modules = self._index.go_modules
        paths = set()
        for module in modules:
            prefix = module.import_path + "/"
            if name.startswith(prefix):
                paths.add(join_paths(module.folder, name.removeprefix(prefix)))
        if paths & self._files:
            return sorted(paths & self._files)

        first_segment = name.partition("/")[0]
        starts_with_host_name = "/" in name and "." in first_segment.strip(".")
        if modules and starts_with_host_name and not self._index.ending_with(name):
            return []  # the file belongs to a dependency
        return None

    def _nearest_to_report(self, paths: list[str]) -> list[str]:
        """Keep only the `paths` in the nearest folder around the report that holds any of them."""
        for folder in self._folders_around_report:
            paths_in_folder = [path for path in paths if path.startswith(folder + "/")]
            if paths_in_folder:
                return paths_in_folder
        return paths

    def _find_package_folder(self, names: Sequence[str]) -> str:
        """Return the folder that the report's names are relative to, or "" if that is the top or is unknown."""
        # Each name votes for every folder from which it leads to a file.
        votes: Counter[str] = Counter()
        voting_names = []
        for name in dict.fromkeys(names):
            suffix = self._longest_known_suffix(name)
            if suffix:
                voting_names.append(name)
                votes.update(path.removesuffix(suffix).rstrip("/") for path in self._index.ending_with(suffix))
        most_votes = max(votes.values(), default=0)
        best_folders = [folder for folder, count in votes.items() if count == most_votes]

        # A report usually lies inside its package.
        for folder in self._folders_around_report:
            if folder in best_folders:
                return folder
        # A report that was moved out of its package belongs to the only folder that holds all of its files.
        is_unanimous = len(best_folders) == 1 and most_votes == len(voting_names)
        if is_unanimous and not any(_has_outside_prefix(name) for name in voting_names):
            return best_folders[0]
        return ""

    def _longest_known_suffix(self, name: str) -> str | None:
        """Return the longest end of `name` that a path ends with. Only a name from outside may lose any folders."""
        if name.startswith(self._repository_prefix) or _INSTALLED_FILE.match(name):
            return None  # these names are not relative to any package
        suffixes = _suffixes(name) if _has_outside_prefix(name) else [name]
        for suffix in suffixes:
            if self._index.ending_with(suffix):
                return suffix
        return None


def _normalise(name: str) -> str:
    return posixpath.normpath(name.replace("\\", "/"))


def _has_outside_prefix(name: str) -> bool:
    """Return whether a name is absolute or starts with `../`, so that its first folders may lie anywhere."""
    return _ABSOLUTE_OR_PARENT_PREFIX.match(name) is not None


def _suffixes(path: str) -> Iterator[str]:
    """Yield `a/b/c`, `b/c` and `c` for `a/b/c`."""
    while path:
        yield path
        path = path.partition("/")[2]

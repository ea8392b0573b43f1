"""Which Python files import which.

Imports are found by pattern, not by parsing: it is many times faster and works on any version's syntax. Whatever
looks like the name of a module or a script counts, since a needless edge costs only a test. A name that is nowhere in
the source cannot be seen.
"""

import posixpath
import re
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property

from checks.core.paths import is_within, join_paths, parent_folders
from checks.python.project import Project

_FROM = re.compile(r"from[ \t]*([\w.]+)[ \t]+import\b[ \t]*(\((?:[^)#]|#.*){0,20000}+\)|.*)")
_IMPORT = re.compile(r"(?:^|[:;]|>>>|\.\.\.)[ \t]*import[ \t]+([\w., \t]+)", re.MULTILINE)
_COMMENT = re.compile("#.*")
# Modules that are named in a string: `monkeypatch.setattr("a.b.c", ...)`, `"pkg.cli:main"`, `"-m", "pkg"`.
_DOTTED_STRING = re.compile(r"""["']([A-Za-z_]\w*(?:\.\w+)+)["':]""")
_PREFIX_STRING = re.compile(r"""["']([A-Za-z_][\w.]*)\.\w*(?:\{|%s|["']\s*\+)""")  # `f"pkg.backends.{name}"`
_SCRIPT_STRING = re.compile(r"""["'/ ]([\w-]+\.py)["' ]""")
_LOADED = re.compile(
    r"""(?:import_module|__import__|importorskip|run_module)\(\s*"""
    r"""(?:f?["']([\w.]*)(["']\s*[,)])?(?:\s*(?:package=)?["']([\w.]+))?)?"""
)
_RUN = re.compile(r"""-m["']?,?\s+["']?([A-Za-z_][\w.]*)""")
_PLUGINS = re.compile(r"pytest_plugins\s*=\s*([\[(][^\])]{0,5000}|.*)")
_SCANS = re.compile(r"iter_modules|walk_packages")
_LISTS_FOLDERS = re.compile(r"\b(?:listdir|scandir|iterdir|[ir]?glob|f?walk|iter_modules|walk_packages)\(")
_NAME_STRING = re.compile(r"""["']([A-Za-z_][\w.]*)["']""")
_STARTS_PROGRAMS = re.compile(
    r"\b(subprocess|pexpect|runpy|pytester|spec_from_file_location|os\.system|sys\.executable)\b"
)


class ImportGraph:
    """`gone` are files that the change deleted or renamed: what still imports them is at risk too."""

    def __init__(self, project: Project, gone: Iterable[str] = ()) -> None:
        self._project = project
        python = sorted(path for path in {*project.files, *gone} if path.endswith(".py"))
        self._packages = {posixpath.dirname(path) for path in python if posixpath.basename(path) == "__init__.py"}
        self._named: dict[str, list[str]] = defaultdict(list)
        self._inside: dict[str, list[str]] = defaultdict(list)
        self._scripts: dict[str, list[str]] = defaultdict(list)
        self._conftests = {
            posixpath.dirname(path): path for path in python if posixpath.basename(path) == "conftest.py"
        }
        for path in python:
            if not project.is_test(path) and not path.endswith("__init__.py"):
                self._scripts[posixpath.basename(path)].append(path)
            for name in self._names(path):
                self._named[name].append(path)
                self._inside[name.rpartition(".")[0]].append(name)
        self.imports: dict[str, set[str]] = {}
        self.launchers: set[str] = set()  # test code that starts programs, which may run any file
        self.folder_listers: set[str] = set()  # code that lists folders, and so sees files come and go
        # Only what the tests can reach is ever read.
        tests = {path for files in project.suite_files.values() for path in files}
        plugins = set(self._files(project.plugins))
        queue = deque(tests)
        while queue:
            if (path := queue.popleft()) not in self.imports:
                source = project.source(path)
                self.imports[path] = set(self._imported(path, source))
                if path in tests:
                    self.imports[path].update(filter(None, map(self._conftests.get, parent_folders(path))), plugins)
                if project.is_test(path) and _STARTS_PROGRAMS.search(source):
                    self.launchers.add(path)
                if _LISTS_FOLDERS.search(source):
                    self.folder_listers.add(path)
                queue.extend(self.imports[path])

    def importers(self, paths: Iterable[str]) -> Mapping[str, tuple[str, ...]]:
        """Every file that reaches one of `paths`, with the first and last step of its shortest way there."""
        users = defaultdict(list)
        for user, imported in sorted(self.imports.items()):
            for path in imported:
                users[path].append(user)
        ways: dict[str, tuple[str, ...]] = dict.fromkeys(paths, ())
        queue = deque(ways)
        while queue:
            path = queue.popleft()
            for user in users[path]:
                if user not in ways:
                    ways[user] = (path, *ways[path][-1:])
                    queue.append(user)
        return ways

    def modules_reading(self, path: str) -> list[str]:
        """For a file that lies among code, such as a template or a C source, the nearest modules above it."""
        if posixpath.basename(path).startswith("README"):
            return []
        return next(filter(None, map(self._modules.get, parent_folders(path))), [])

    @cached_property
    def _modules(self) -> dict[str, list[str]]:
        """By folder, below the project's own."""
        project, modules = self._project, dict[str, list[str]]()
        for path in sorted({*self.imports, *(path for path in project.files if path.endswith("/__init__.py"))}):
            if (
                path.endswith(".py")
                and not project.is_test(path)
                and not is_within(project.root, folder := posixpath.dirname(path))
            ):
                modules.setdefault(folder, []).append(path)
        return modules

    def _names(self, path: str) -> set[str]:
        """Each name under which the file can be imported. pytest adds the folder above its outermost package."""
        own = next((folder for folder in parent_folders(path) if folder not in self._packages), "")
        roots = {"", own, self._project.root, *self._project.source_roots}
        return {_dotted(path[len(root) :].lstrip("/")) for root in roots if is_within(path, root)}

    def _imported(self, path: str, source: str) -> Iterator[str]:
        names = {_dotted(path)}  # a module runs its packages' `__init__`
        folder = posixpath.dirname(path)
        source = source.replace("\\\r\n", " ").replace("\\\n", " ")

        def absolute(module: str, start: str = folder) -> str:
            rest = module.lstrip(".")
            if rest == module:
                return module
            return _dotted(join_paths(start, "../" * (len(module) - len(rest) - 1) + rest))

        for module, members in _FROM.findall(source):
            module = absolute(module)
            names.add(module)
            names.update(f"{module}.{member}".lstrip(".") for member in re.findall(r"\w+", _COMMENT.sub("", members)))
            if members.startswith("*"):
                names.update(self._inside.get(module, ()))
        for listed in _IMPORT.findall(source):
            names.update(part.split()[0] for part in listed.split(",") if part.strip())
        names.update(set(_DOTTED_STRING.findall(source)) - {"conftest.py"})  # any other file may be run by name
        names.update(f"{module}.__main__" for module in _RUN.findall(source))
        names.update(name for listed in _PLUGINS.findall(source) for name in re.findall(r"[\w.]+", listed))
        names.update(name for package in set(_PREFIX_STRING.findall(source)) for name in self._below(package))
        for module, complete, package in _LOADED.findall(source):
            if complete:
                names.add(absolute(module, package.replace(".", "/") or folder))
            else:  # the name is made at run time, so it may be any module of the package that it starts with
                names.update(self._below(absolute(module[: module.rfind(".") + 1] or ".").rstrip(".")))
        if "INSTALLED_APPS" in source:  # Django imports an app's models, migrations and template tags by convention
            for app in _NAME_STRING.findall(source):
                package = app.partition(".apps.")[0]
                names.update([package, *self._below(package)])
        if _SCANS.search(source):
            names.update(self._below(_dotted(folder)))
        if _STARTS_PROGRAMS.search(source):
            yield from (script for name in _SCRIPT_STRING.findall(source) for script in self._scripts.get(name, ()))
        yield from self._files(names)

    def _files(self, names: Iterable[str]) -> Iterator[str]:
        for name in names:
            while name:
                yield from self._named.get(name, ())
                name = name.rpartition(".")[0]

    def _below(self, package: str) -> Iterator[str]:
        for name in self._inside.get(package, ()):
            if name != package:
                yield name
                yield from self._below(name)


def _dotted(path: str) -> str:
    return ("/" + path).removesuffix(".py").removesuffix("/__init__")[1:].replace("/", ".")

"""Works out where a project keeps its code and its tests, from its files and its tools' settings."""

import configparser
import os
import posixpath
import re
import shlex
import sys
from collections.abc import Iterator
from itertools import pairwise, takewhile
from pathlib import Path
from typing import Any

from checks.core.errors import CannotCheck
from checks.core.files import read_setting
from checks.core.paths import PathSet, is_within, join_paths, parent_folders
from checks.core.policy import FoundPolicy, Policy
from checks.python.encoding import read_source
from checks.python.project import DEFAULT_TEST_PATTERNS, Project, matches_file_pattern

_PROJECT_MARKERS = ("pyproject.toml", "setup.py", "setup.cfg", "pytest.ini", "tox.ini")
_USUAL_SOURCE_FOLDERS = ("src", "lib", "python")
_MEMBER = re.compile(r"((?!(?:tests?|testing|docs?|examples?)/)[^/]+/){1,2}(pyproject\.toml|setup\.py)")
_PACKAGE_DIR = re.compile(r"""package_dir\s*=\s*\{\s*(?:""|'')\s*:\s*["']([^"']+)""")
_NOT_ENTERED = ["*.egg", ".*", "_darcs", "build", "CVS", "dist", "node_modules", "venv", "{arch}"]  # pytest's default
_USUAL_DOCS = (
    *("*.md", "*.rst", "*.adoc", "/docs/", "/doc/", "/mkdocs.yml", "/.readthedocs.y*ml", "/CITATION.cff"),
    *(name + suffix for name in ("README", "LICENSE", "NOTICE", "AUTHORS", "CHANGELOG") for suffix in ("", ".txt")),
)
_DJANGO_SETTINGS = "DJANGO_SETTINGS_MODULE"


def read_project(top: Path, start: Path, files: frozenset[str], found: FoundPolicy) -> Project:
    root = _root(top, start, found)
    settings = _pytest_settings(top / root)
    patterns = tuple(settings.get("python_files") or DEFAULT_TEST_PATTERNS)
    ordered = sorted(files)
    targets, collected = {}, {}
    for name, suite in found.policy.suites.items():
        targets[name] = tuple(_expanded(suite.tests, root, ordered))
        places = targets[name] or tuple(_expanded(settings.get("testpaths", []), root, ordered))
        wanted = patterns + _doctest_patterns([*settings.get("addopts", []), *suite.args])
        skipped = settings.get("norecursedirs", _NOT_ENTERED)
        collected[name] = tuple(_collected(places, ordered, wanted, skipped))
        if not collected[name] and not targets[name]:  # pytest too falls back on the whole project
            collected[name] = tuple(_collected((root,), ordered, wanted, skipped))
    roots = _source_roots(top, root, files, found.policy, settings.get("pythonpath", []))
    options = [*settings.get("addopts", []), *(arg for suite in found.policy.suites.values() for arg in suite.args)]
    plugins = (*_plugins(top / root, options), *_django_settings(settings, options, found.policy))
    docs = PathSet(_USUAL_DOCS if found.policy.docs is None else found.policy.docs, root)
    return Project(
        top, root, files, roots, targets, collected, patterns, lambda name: read_source(top / name), docs, plugins
    )


def pytest_import_path(folder: Path, root: str) -> set[str]:
    """Returns the repository paths that pytest's `pythonpath` setting names. `folder` holds the settings of `root`."""
    return {join_paths(root, entry) for entry in _pytest_settings(folder).get("pythonpath", [])}


def _plugins(folder: Path, options: list[str]) -> Iterator[str]:
    """Those that `-p` names, and those that the project offers to pytest as entry points."""
    yield from re.findall(r"(?:^| )-p[ =]?([\w.]+)(?= |$)", " ".join(options))
    for name in ("pyproject.toml", "setup.cfg", "setup.py"):
        for entries in re.findall(r"pytest11\W*((?:.+\n?){1,20})", read_source(folder / name)):
            yield from re.findall(r"=\s*[\"']?([\w.]+)", entries)


def _django_settings(settings: dict[str, list[str]], options: list[str], policy: Policy) -> Iterator[str]:
    """Yields each module that pytest-django may load as the settings, before any test."""
    yield from settings.get(_DJANGO_SETTINGS, [])
    yield from _values_of("--ds", options)
    for environment in (os.environ, *(suite.env for suite in policy.suites.values())):
        if _DJANGO_SETTINGS in environment:
            yield environment[_DJANGO_SETTINGS]


def _values_of(option: str, args: list[str]) -> list[str]:
    words = [part for arg in args for part in arg.split("=", 1)]
    return [value for name, value in pairwise(words) if name == option]


def _root(top: Path, start: Path, found: FoundPolicy) -> str:
    if found.file is None:
        inner = takewhile(lambda folder: folder != top, (start, *start.parents))
        marked = (folder for folder in (top, *inner) if any((folder / name).is_file() for name in _PROJECT_MARKERS))
        return join_paths("", next(marked, top).relative_to(top).as_posix())
    root = join_paths(found.file.parent.relative_to(top).as_posix(), found.policy.root)
    if root.startswith(("..", "/")) or not (top / root).is_dir():
        raise CannotCheck(
            f"{found.file}: `root` is `{found.policy.root}`, which is not a folder of this repository.",
            "Give the project's folder, relative to the policy file.",
        )
    return root


def _ini(path: Path) -> configparser.ConfigParser:
    parser = configparser.ConfigParser(interpolation=None, strict=False)
    try:
        parser.read_string(read_source(path), str(path))
    except configparser.Error as error:
        raise CannotCheck(f"Cannot read {path}: {error}", "Correct that line.") from None
    return parser


def _pytest_settings(folder: Path) -> dict[str, list[str]]:
    """The settings of the first file that pytest would accept, each as a list of words."""

    def candidates() -> Iterator[Any]:
        """None where pytest looks further. A file of its own counts even if it is empty."""
        for name in ("pytest.toml", ".pytest.toml"):
            yield read_setting(folder / name, "pytest") if (folder / name).is_file() else None
        for name in ("pytest.ini", ".pytest.ini"):
            yield dict(_ini(folder / name)).get("pytest", {}) if (folder / name).is_file() else None
        table = read_setting(folder / "pyproject.toml", "tool", "pytest")
        yield table.get("ini_options", table or None)
        yield dict(_ini(folder / "tox.ini")).get("pytest")
        yield dict(_ini(folder / "setup.cfg")).get("tool:pytest")

    table: Any = next((each for each in candidates() if each is not None), {})
    try:
        return {
            key: shlex.split(table[key]) if isinstance(table[key], str) else list(map(str, table[key]))
            for key in ("testpaths", "python_files", "norecursedirs", "pythonpath", "addopts", _DJANGO_SETTINGS)
            if key in table
        }
    except (ValueError, TypeError) as error:
        raise CannotCheck(f"Cannot read pytest's settings in {folder}: {error}.", "Check that `pytest` runs.") from None


def _doctest_patterns(args: list[str]) -> tuple[str, ...]:
    globs = _values_of("--doctest-glob", args) or ["test*.txt"]  # pytest's default
    return (*globs, "*.py") if "--doctest-modules" in args else tuple(globs)


def _expanded(entries: tuple[str, ...] | list[str], root: str, files: list[str]) -> Iterator[str]:
    """Repository paths for a list of tests. No shell stands between us and pytest, so wildcards are expanded here."""
    for entry in entries:
        path, separator, node = entry.partition("::")
        matches: list[str] = []
        if not node and ("*" in path or "?" in path):
            pattern = PathSet(["/" + path], root)
            for file in files:
                if file in pattern:
                    widest = [file, *takewhile(pattern.__contains__, parent_folders(file))][-1]
                    if widest != file or matches_file_pattern(file, DEFAULT_TEST_PATTERNS) or not path.endswith("*"):
                        matches.append(widest)
        yield from dict.fromkeys(matches) or [join_paths(root, path) + separator + node]


def _collected(places: tuple[str, ...], files: list[str], wanted: tuple[str, ...], skipped: list[str]) -> Iterator[str]:
    named, shunned = {place.partition("::")[0] for place in places}, tuple(skipped)
    starts = tuple(named)
    for file in (file for file in files if file.startswith(starts)):
        if file in named:
            yield file
        elif matches_file_pattern(file, wanted):
            for folder in parent_folders(file):
                if folder in named:
                    yield file
                    break
                if matches_file_pattern(folder, shunned):
                    break


def _source_roots(top: Path, root: str, files: frozenset[str], policy: Policy, extra: list[str]) -> tuple[str, ...]:
    if policy.sources:
        return tuple(join_paths(root, folder) for folder in policy.sources)
    tool = top / root / "pyproject.toml"
    setuptools = read_setting(tool, "tool", "setuptools")
    packages = setuptools.get("packages")
    declared = [
        setuptools.get("package-dir", {}).get(""),
        *(packages.get("find", {}).get("where", []) if isinstance(packages, dict) else []),
        *(
            posixpath.dirname(path)
            for path in read_setting(tool, "tool", "hatch", "build", "targets", "wheel", "packages")
        ),
        *(package.get("from") for package in read_setting(tool, "tool", "poetry", "packages")),
        read_setting(tool, "tool", "maturin", "python-source"),
        *re.findall(r"^\s*=\s*(\S+)", _ini(top / root / "setup.cfg").get("options", "package_dir", fallback=""), re.M),
        *_PACKAGE_DIR.findall(read_source(top / root / "setup.py")),
    ]
    # A folder that is a package, or that would hide a module of the standard library, is not meant for the path.
    unfit = ("__init__", *sys.stdlib_module_names)
    places = {name: join_paths(root, name) for name in _USUAL_SOURCE_FOLDERS}
    usual = [name for name, place in places.items() if files.isdisjoint(f"{place}/{module}.py" for module in unfit)]
    marks = (path for path in files if path.endswith(("pyproject.toml", "setup.py")) and is_within(path, root))
    inside = (path.removeprefix(root).lstrip("/") for path in marks)
    usual += sorted(f"{posixpath.dirname(path)}/src" for path in inside if _MEMBER.fullmatch(path))
    folders = [join_paths(root, folder) for folder in (*declared, *extra, *usual) if folder]
    holding = [folder for folder in folders if any(file.endswith(".py") and is_within(file, folder) for file in files)]
    return tuple(dict.fromkeys([*holding, root]))

"""The Python project under test: where its code and its tests are."""

import posixpath
import re
from collections.abc import Callable
from dataclasses import dataclass
from fnmatch import translate
from functools import cache, cached_property
from itertools import takewhile
from pathlib import Path

from checks.core.paths import PathSet, is_within, parent_folders, relative_path
from checks.python.statements import statement_first_lines

_TEST_FOLDER_NAMES = {"test", "tests", "testing"}
_DEFINES_TESTS = re.compile(r"^\s*(?:(?:async )?def test|class Test)|\b(?:pytest|unittest)\b", re.MULTILINE)
PYTEST_SETTINGS_FILES = (
    *("pytest.toml", ".pytest.toml", "pytest.ini", ".pytest.ini"),
    *("pyproject.toml", "tox.ini", "setup.cfg"),
)

DEFAULT_TEST_PATTERNS = ("test_*.py", "*_test.py")


@dataclass(frozen=True)
class Project:
    """All paths but `top` are repository paths."""

    top: Path
    root: str
    files: frozenset[str]  # what the working tree holds, less what git ignores
    source_roots: tuple[str, ...]  # in the order of the import path
    suite_targets: dict[str, tuple[str, ...]]  # what each suite hands to pytest: folders, files and node ids
    suite_files: dict[str, tuple[str, ...]]  # the files that pytest should collect from those
    test_patterns: tuple[str, ...]
    source: Callable[[str], str]  # a file's text, and nothing for one that is gone
    docs: PathSet  # files that are not measured, analysed or undone for a proof. Test selection does not use this
    plugins: tuple[str, ...] = ()  # the modules that pytest loads before any test

    @property
    def folder(self) -> Path:
        return self.top / self.root

    @cached_property
    def test_modules(self) -> frozenset[str]:
        """Files of tests, in a suite or not. Source files that hold doctests, or are only named like tests, are not."""
        collected = (path for files in self.suite_files.values() for path in files)
        named = {path for path in collected if matches_file_pattern(path, self.test_patterns)}
        named.update(
            path for path in self.files if "test" in path and matches_file_pattern(path, DEFAULT_TEST_PATTERNS)
        )
        return frozenset(path for path in named if _named_for_tests(path) or _DEFINES_TESTS.search(self.source(path)))

    @cached_property
    def folders_with_tests(self) -> frozenset[str]:
        return frozenset(folder for path in self.test_modules for folder in parent_folders(path))

    @cached_property
    def test_folders(self) -> frozenset[str]:
        """Folders that are named for tests and hold some. A `testing` package of source code is not one."""
        return frozenset(
            folder
            for path in self.test_modules
            for depth, folder in enumerate(_named_for_tests(path))
            if not (depth and folder.lower().endswith("testing"))
        )

    def module_name(self, path: str) -> str | None:
        """The dotted name of a module that lies in a package."""
        packages = list(takewhile(lambda folder: f"{folder}/__init__.py" in self.files, parent_folders(path)))
        if not packages or not path.endswith(".py"):
            return None
        return relative_path(path, posixpath.dirname(packages[-1]))[:-3].removesuffix("/__init__").replace("/", ".")

    def statement_first_lines(self, path: str) -> dict[int, int]:
        """Return, for each line of code in a Python file, the line on which its statement starts."""
        return statement_first_lines(self.source(path))

    def contains(self, path: str) -> bool:
        """Whether `path` lies in the project or its sources, and not elsewhere in the repository."""
        return any(is_within(path, home) for home in (self.root, *self.source_roots))

    def is_test(self, path: str) -> bool:
        """Whether `path` is a test, or the fixtures or data of one."""
        return (
            path in self.test_modules
            or posixpath.basename(path) == "conftest.py"
            or not self.test_folders.isdisjoint(parent_folders(path))
        )


def _named_for_tests(path: str) -> list[str]:
    """Those of the folders above `path`, nearest first."""
    return [folder for folder in parent_folders(path) if posixpath.basename(folder).lower() in _TEST_FOLDER_NAMES]


def matches_file_pattern(path: str, patterns: tuple[str, ...]) -> bool:
    """As pytest matches: a pattern with a slash against the end of the path, any other against the name."""
    by_name, by_path = _compiled(patterns)
    return bool(by_name.match(path.rpartition("/")[2]) or by_path.match("/" + path))


@cache
def _compiled(patterns: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str]]:
    names = [translate(pattern) for pattern in patterns if "/" not in pattern]
    paths = [translate("*/" + pattern) for pattern in patterns if "/" in pattern]
    return re.compile("|".join(names) or "(?!)"), re.compile("|".join(paths) or "(?!)")

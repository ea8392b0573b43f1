"""The Python project under test: where its code and its tests are. layout.py works that out."""

import posixpath
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from fnmatch import translate
from functools import cache, cached_property
from pathlib import Path

from checks.core.paths import PathSet, is_within, parent_folders, relative_path
from checks.python.parser import SourceParser
from checks.python.statements import statement_first_lines

# In the order in which pytest tries them.
PYTEST_SETTINGS_FILES = (
    "pytest.toml",
    ".pytest.toml",
    "pytest.ini",
    ".pytest.ini",
    "pyproject.toml",
    "tox.ini",
    "setup.cfg",
)
DEFAULT_TEST_PATTERNS = ("test_*.py", "*_test.py")

_TEST_FOLDER_NAMES = {"test", "tests", "testing"}
# Matches a line that starts `def test_a` or `class TestA`, or the word `pytest` or `unittest`. A text search also works
# on a file that cannot be parsed, and keeps `checks lint` quick where thousands of tests lie beside their source.
_SIGN_OF_TESTS = re.compile(r"^\s*(?:(?:async )?def test|class Test)|\b(?:pytest|unittest)\b", re.MULTILINE)
_MATCHES_NOTHING = "(?!)"


@dataclass(frozen=True)
class Project:
    """Every path other than `top` is a repository path: it has forward slashes and is relative to `top`."""

    top: Path
    """The top folder of the git working tree."""
    root: str
    """The project's folder, in which pytest starts. It is empty unless the project is a part of a monorepo."""
    files: frozenset[str]
    """The files in the working tree, other than those that git ignores."""
    source_roots: tuple[str, ...]
    """The folders from which the project's modules are imported, in the order of the import path."""
    suite_targets: dict[str, tuple[str, ...]]
    """The folders, files and node IDs that each suite passes to pytest."""
    suite_files: dict[str, tuple[str, ...]]
    """The files that pytest is expected to collect for each suite."""
    test_patterns: tuple[str, ...]
    """pytest's `python_files` setting."""
    source: Callable[[str], str]
    """Returns the text of a file, which is empty if the file does not exist."""
    docs: PathSet
    """The files that are not measured, analysed, or reverted for a proof. Test selection does not use this."""
    plugins: tuple[str, ...] = ()
    """The modules that pytest loads before any test."""
    parser: SourceParser = field(default_factory=SourceParser)

    @property
    def folder(self) -> Path:
        return self.top / self.root

    @cached_property
    def collected_files(self) -> frozenset[str]:
        """The files that any suite collects, including those that it collects for their doctests."""
        return frozenset[str]().union(*self.suite_files.values())

    @cached_property
    def test_modules(self) -> frozenset[str]:
        """The files of tests, in a suite or not. A source file with doctests, or with a test-like name, is not one."""
        candidates = {path for path in self.collected_files if matches_file_pattern(path, self.test_patterns)}
        for path in self.files:
            if "test" in path and matches_file_pattern(path, DEFAULT_TEST_PATTERNS):  # the first check is the faster
                candidates.add(path)
        return frozenset(path for path in candidates if _parents_named_for_tests(path) or self._mentions_tests(path))

    @cached_property
    def folders_with_tests(self) -> frozenset[str]:
        """The folders that have a test module anywhere below them."""
        folders: set[str] = set()
        for path in self.test_modules:
            folders.update(parent_folders(path))
        return frozenset(folders)

    @cached_property
    def test_folders(self) -> frozenset[str]:
        """The folders that are named for tests and hold some. Everything in them is test code or test data."""
        folders = set()
        for path in self.test_modules:
            named_for_tests = _parents_named_for_tests(path)
            folders.update(named_for_tests[:1])
            # In `numpy/testing/tests/test_a.py`, `testing` is a package of source code that has its own tests.
            folders.update(folder for folder in named_for_tests[1:] if not folder.lower().endswith("testing"))
        return frozenset(folders)

    def module_name(self, path: str) -> str | None:
        """Return the dotted name of a module that lies in a package, or None for any other file."""
        outermost_package = None
        for folder in parent_folders(path):
            if f"{folder}/__init__.py" not in self.files:
                break
            outermost_package = folder
        if outermost_package is None or not path.endswith(".py"):
            return None
        import_path = relative_path(path, posixpath.dirname(outermost_package))
        return import_path.removesuffix(".py").removesuffix("/__init__").replace("/", ".")

    def statement_first_lines(self, path: str) -> dict[int, int]:
        """Return, for each line of code in a Python file, the line on which its statement starts."""
        return statement_first_lines(self.source(path), self.parser)

    def contains(self, path: str) -> bool:
        """Return whether `path` lies in the project's folder or a source root, and not elsewhere in the repository."""
        return any(is_within(path, folder) for folder in (self.root, *self.source_roots))

    def is_test(self, path: str) -> bool:
        """Return whether `path` is a test module, or a conftest, helper or data file of the tests."""
        return (
            path in self.test_modules
            or posixpath.basename(path) == "conftest.py"
            or not self.test_folders.isdisjoint(parent_folders(path))
        )

    def _mentions_tests(self, path: str) -> bool:
        return bool(_SIGN_OF_TESTS.search(self.source(path)))


def matches_file_pattern(path: str, patterns: tuple[str, ...]) -> bool:
    """Match as pytest does: a pattern with a slash against the end of the path, and any other against the name."""
    name_regex, path_regex = _compile_patterns(patterns)
    return bool(name_regex.match(path.rpartition("/")[2]) or path_regex.match("/" + path))


@cache
def _compile_patterns(patterns: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str]]:
    for_names = [translate(pattern) for pattern in patterns if "/" not in pattern]
    for_paths = [translate("*/" + pattern) for pattern in patterns if "/" in pattern]
    return re.compile("|".join(for_names) or _MATCHES_NOTHING), re.compile("|".join(for_paths) or _MATCHES_NOTHING)


def _parents_named_for_tests(path: str) -> list[str]:
    """Return the folders above `path` that have a name such as `tests`, nearest first."""
    return [folder for folder in parent_folders(path) if posixpath.basename(folder).lower() in _TEST_FOLDER_NAMES]

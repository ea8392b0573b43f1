"""Predicts which files pytest collects for a suite, from the repository's list of files and pytest's settings.

`pytest --collect-only` would import every conftest and test file. The bot must not do that, and `checks plan` has to
be quick and to work without the project's dependencies. A test holds the prediction equal to pytest's own answer.

The prediction only decides which suites and files are at risk: pytest itself still collects each suite that runs. It
keeps the files that `--ignore` or a conftest excludes, which at worst makes a suite run needlessly.
"""

from collections.abc import Iterable, Sequence
from itertools import takewhile

from checks.core.paths import PathSet, join_paths, parent_folders
from checks.core.test_id import TestId
from checks.python.project import DEFAULT_TEST_PATTERNS, matches_file_pattern
from checks.python.pytest_config import PytestConfig, option_values

_DEFAULT_DOCTEST_GLOB = "test*.txt"


def expand_targets(entries: Iterable[str], root: str, files: Sequence[str]) -> tuple[str, ...]:
    """Return the repository paths for folders, files and node IDs that are given relative to `root`.

    No shell starts pytest, so wildcards are expanded here. One that matches nothing is kept, for pytest to report.
    """
    targets: list[str] = []
    for entry in map(TestId, entries):
        has_wildcard = not entry.name and ("*" in entry.path or "?" in entry.path)
        matches = _wildcard_matches(entry.path, root, files) if has_wildcard else []
        targets += matches or [str(entry.with_path(join_paths(root, entry.path)))]
    return tuple(targets)


def predict_collected_files(
    targets: Sequence[str], args: Sequence[str], config: PytestConfig, root: str, files: Sequence[str]
) -> tuple[str, ...]:
    """Return those of `files` that pytest collects when it starts in `root` with these targets and other arguments."""
    file_patterns = config.python_files + _doctest_patterns([*config.addopts, *args])
    if targets:
        return _files_under(targets, files, file_patterns, config.norecursedirs)
    testpaths = expand_targets(config.testpaths, root, files)
    collected = _files_under(testpaths, files, file_patterns, config.norecursedirs)
    # pytest too searches the whole project if `testpaths` leads nowhere.
    return collected or _files_under([root], files, file_patterns, config.norecursedirs)


def _wildcard_matches(wildcard: str, root: str, files: Sequence[str]) -> list[str]:
    try:
        pattern = PathSet(["/" + wildcard], root)
    except ValueError:  # for pytest and for a shell, a malformed wildcard matches nothing
        return []
    matches = []
    for file in files:
        if file not in pattern:
            continue
        matching_folders = list(takewhile(lambda folder: folder in pattern, parent_folders(file)))
        if matching_folders:
            matches.append(matching_folders[-1])
        elif matches_file_pattern(file, DEFAULT_TEST_PATTERNS) or not wildcard.endswith("*"):
            matches.append(file)  # `tests/*` does not mean the helpers and data files in that folder
    return list(dict.fromkeys(matches))


def _doctest_patterns(args: Sequence[str]) -> tuple[str, ...]:
    patterns = option_values("--doctest-glob", args) or [_DEFAULT_DOCTEST_GLOB]
    if "--doctest-modules" in args:
        patterns.append("*.py")
    return tuple(patterns)


def _files_under(
    targets: Sequence[str], files: Sequence[str], file_patterns: tuple[str, ...], norecursedirs: tuple[str, ...]
) -> tuple[str, ...]:
    target_paths = {TestId(target).path for target in targets}
    prefixes = tuple(target_paths)
    collected = []
    for file in files:
        if not file.startswith(prefixes):
            continue
        is_named = file in target_paths  # pytest takes such a file whatever it is called
        if is_named or (matches_file_pattern(file, file_patterns) and _is_found(file, target_paths, norecursedirs)):
            collected.append(file)
    return tuple(collected)


def _is_found(file: str, target_folders: set[str], norecursedirs: tuple[str, ...]) -> bool:
    """Return whether the file lies below one of the folders, with no folder in between that pytest does not enter."""
    for folder in parent_folders(file):
        if folder in target_folders:
            return True
        if matches_file_pattern(folder, norecursedirs):
            return False
    return False

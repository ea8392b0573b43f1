"""Chooses the existing tests that programs start from."""

import posixpath
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

from checks.context import RunContext
from checks.core.test_id import SEPARATOR, TestId
from checks.python.syntax import parse_module
from checks.python.units import words_in
from checks.runner.invocation import PytestInvocation
from checks.runner.variants import SuiteRun
from checks.steps.compare.changed_code import ChangedCode, functions_in

PLACEHOLDER_SOURCE = "def test_placeholder():\n    pass\n"
"""If no test imports the changed code, this file is added to the scratch copies to serve as the host."""

_MAX_HOSTS = 120
_MAX_FILES = 4
_MAX_TOTAL_SECONDS = 4  # of the hosts' own runs, which also bounds the time to collect them


@dataclass(frozen=True)
class HostChoice:
    invocation: PytestInvocation
    tests: list[TestId]
    """The most promising come first."""
    placeholder_path: str | None = None


def choose_hosts(
    context: RunContext, code: ChangedCode, runs: Sequence[SuiteRun], default: PytestInvocation
) -> HostChoice:
    """Return tests of the suite that comes closest to the changed code. `default` serves if no suite ran."""
    ranking = _FileRanking(context, code)
    choices = []
    for run in runs:
        covering = _covering_tests(code, run)
        tests = _within_limits(covering, run, ranking)
        if not covering or not code.acts_only_through_functions:
            tests = _within_limits([*tests, *_tests_of_nearest_files(run, ranking)], run, ranking)
        if tests:
            choices.append(((not covering, ranking.rank(tests[0].path)), HostChoice(run.invocation, tests)))
    if choices:
        return min(choices, key=lambda ranked: ranked[0])[1]

    invocation = runs[0].invocation if runs else default
    path = _new_test_path(context, code, invocation.name)
    return HostChoice(invocation, [TestId(f"{path}{SEPARATOR}test_placeholder")], path)


class _FileRanking:
    """Ranks test files by how close they are to the changed code, by their names and by their imports."""

    def __init__(self, context: RunContext, code: ChangedCode) -> None:
        self._project = context.project
        self.importers = context.import_graph.importers(code.base_edits)
        self._stems = {_stem(path) for path in code.base_edits}
        self._words = code.changed_names | words_in(" ".join(code.function_names))
        self._ranks: dict[str, tuple[bool, int, int]] = {}

    def rank(self, path: str) -> tuple[bool, int, int]:
        if path not in self._ranks:
            is_named_alike = _stem(path).removeprefix("test_").removesuffix("_test") in self._stems
            shared_words = len(self._words & words_in(self._project.source(path)))
            distance = self.importers[path].length if path in self.importers else len(self.importers)
            self._ranks[path] = (not is_named_alike, distance, -shared_words)
        return self._ranks[path]

    def can_be_patched(self, path: str) -> bool:
        """A patch is text, so it cannot edit a link or a file in another encoding."""
        file = self._project.top / path
        if path not in self._project.test_modules or file.is_symlink():
            return False
        return file.read_bytes().decode("utf-8-sig", errors="replace") == self._project.source(path)

    def shared_words_by_test(self, path: str) -> dict[str, int]:
        tree = parse_module(source := self._project.source(path))
        lines = source.split("\n")
        counts = {}
        for name, node in functions_in(tree.body if tree else []):
            words = words_in("\n".join(lines[node.lineno - 1 : node.end_lineno]))
            counts[name.replace(".", SEPARATOR)] = len(self._words & words)
        return counts


def _stem(path: str) -> str:
    file = PurePosixPath(path)
    return (file.parent.name if file.stem == "__init__" else file.stem).strip("_")


def _covering_tests(code: ChangedCode, run: SuiteRun) -> list[TestId]:
    """Return the tests that ran a changed line, and then those that ran other lines of the same functions."""
    coverage = run.per_test_coverage
    on_changed_lines: list[TestId] = []
    in_functions: list[TestId] = []
    for module in code.head if coverage else []:
        assert coverage is not None
        lines: set[int] = set()
        for function in module.functions.values():
            lines.update(range(function.body[0].lineno, (function.end_lineno or 0) + 1))
        on_changed_lines += coverage.tests_covering(module.path, lines & module.changed_lines)
        in_functions += coverage.tests_covering(module.path, lines)
    return on_changed_lines + in_functions


def _tests_of_nearest_files(run: SuiteRun, ranking: _FileRanking) -> list[TestId]:
    """Return the tests of the files that import the changed code, starting with those that name it."""
    paths = {test.path for test in run.test_functions} & ranking.importers.keys()
    tests = []
    for path in sorted(sorted(paths), key=ranking.rank)[:_MAX_FILES]:
        shared_words = ranking.shared_words_by_test(path)
        tests_of_file = [test for test in run.test_functions if test.path == path]
        tests_of_file.sort(key=lambda test: -shared_words.get(test.name, 0))
        tests += tests_of_file[: _MAX_HOSTS // 2]
    return tests


def _within_limits(tests: list[TestId], run: SuiteRun, ranking: _FileRanking) -> list[TestId]:
    """Keep the first of the tests that fit the limits, and put those of the nearest files first."""
    not_skipped = set(run.test_functions)
    candidates = [test for test in dict.fromkeys(tests) if test in not_skipped]
    paths = sorted(filter(ranking.can_be_patched, dict.fromkeys(test.path for test in candidates)), key=ranking.rank)
    durations = run.per_test_coverage.seconds if run.per_test_coverage else {}

    chosen: list[TestId] = []
    seconds = 0.0
    for test in candidates:
        duration = durations.get(test, 0)
        fits = not chosen or (duration < _MAX_TOTAL_SECONDS / 4 and seconds + duration < _MAX_TOTAL_SECONDS)
        if test.path in paths[:_MAX_FILES] and fits and len(chosen) < _MAX_HOSTS:
            chosen.append(test)
            seconds += duration
    return sorted(chosen, key=lambda test: paths.index(test.path))


def _new_test_path(context: RunContext, code: ChangedCode, suite: str) -> str:
    project = context.project
    test_files = sorted(set(project.suite_files[suite]) & project.test_modules, key=lambda path: path.count("/"))
    folder = posixpath.dirname(test_files[0]) if test_files else posixpath.join(project.root, "tests")
    pattern = next((pattern for pattern in project.test_patterns if pattern.count("*") == 1), "test_*.py")
    stem = _stem(next(iter(code.base_edits)))
    while posixpath.join(folder, pattern.replace("*", stem)) in project.files:
        stem += "_behaviour"
    return posixpath.join(folder, pattern.replace("*", stem))

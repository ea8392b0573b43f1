"""Which lines each test ran and which files it opened, in one run of a suite.

The tracer labels each recorded line with a *context*, which the pytest plugin sets to one of these:

- the ID of a test function, without parameters, while that test runs;
- the path of a test file, while pytest collects it;
- `FIXTURE_CONTEXT_PREFIX` and a name, while a fixture that several tests share is set up or torn down;
- `IMPORT_CONTEXT`, while a module is imported and at all other times.
"""

import os
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from checks.core.paths import parent_folders
from checks.core.test_id import TestId
from checks.python.project import Project
from checks.runner.recorded_run import needs_coverage_py, read_contexts, used_coverage_py
from checks.standalone.paddock_checks_plugin import protocol
from checks.standalone.paddock_checks_plugin.protocol import ACTIVITY_FILE_PREFIX, FIXTURE_CONTEXT_PREFIX, Activity

IMPORT_CONTEXT = protocol.IMPORT_CONTEXT


def folder_listing_path(folder: str) -> str:
    """Return the path that stands for a listing of `folder` in `PerTestCoverage.opened`."""
    return f"{folder}/"


@dataclass
class PerTestCoverage:
    """What the tests of one run did. A test here is a test function, with all of its parameters together."""

    is_whole_project: bool = True
    """If False, `lines` is complete only for the changed functions, and `opened` is empty."""
    used_coverage_py: bool = True
    """False if the change tracer alone measured every process of the run."""
    needs_coverage_py: bool = False
    """True if a changed file ran in a way that the change tracer could not observe."""
    collected: set[TestId] = field(default_factory=set)
    seconds: dict[TestId, float] = field(default_factory=dict)
    """The duration of each test that ran."""
    fixtures: dict[TestId, set[str]] = field(default_factory=dict)
    """The names of the fixtures that each test used."""
    lines: dict[str, dict[str, Sequence[int]]] = field(default_factory=dict)
    """The lines that ran, by context and then by path. As in coverage.py, -N is a call of the function at line N."""
    opened: dict[str, set[str]] = field(default_factory=dict)
    """The files that each context opened, and the folders that it listed."""
    untraceable: set[str] = field(default_factory=set)
    """The contexts that did something that cannot be followed, such as starting a program."""

    @property
    def recorded_nothing(self) -> bool:
        """True if the recording evidently failed, so that it does not show which tests ran a line."""
        return not self.lines if self.is_whole_project else not self.seconds

    def contexts(self, test: str) -> Iterator[str]:
        """Yield the test's own context and those of its fixtures."""
        yield test
        for fixture_name in self.fixtures.get(TestId(test), ()):
            yield FIXTURE_CONTEXT_PREFIX + fixture_name

    def tests_covering(self, path: str, lines: Collection[int]) -> list[TestId]:
        """Return, fastest first, the tests that ran one of these lines, or whose file's collection did."""
        wanted_lines = set(lines)
        covering_contexts = set()
        for context, lines_by_path in self.lines.items():
            if not wanted_lines.isdisjoint(lines_by_path.get(path, ())):
                covering_contexts.add(context)
        tests = []
        for test in self.tests_fastest_first:
            if test.path in covering_contexts or not covering_contexts.isdisjoint(self.contexts(test)):
                tests.append(test)
        return tests

    def runs_on_import(self, path: str, lines: Collection[int]) -> bool:
        """Return whether one of these lines ran during an import, so that any test may depend on it."""
        import_lines = self.lines.get(IMPORT_CONTEXT, {}).get(path, ())
        return not set(lines).isdisjoint(import_lines)

    def functions_called_only_by_tests(self, path: str) -> list[int]:
        """Return the first lines of the file's functions that a test called, but no import and no collection did."""
        called_by_tests: set[int] = set()
        called_earlier: set[int] = set()
        for context, lines_by_path in self.lines.items():
            is_test = context in self.seconds or context.startswith(FIXTURE_CONTEXT_PREFIX)
            called = called_by_tests if is_test else called_earlier
            called.update(lines_by_path.get(path, ()))
        return [-line for line in called_by_tests - called_earlier if line < 0]

    @cached_property
    def tests_fastest_first(self) -> list[TestId]:
        return sorted(self.seconds, key=lambda test: self.seconds[test])


def read_per_test_coverage(run_folder: Path, project: Project, is_whole_project: bool) -> PerTestCoverage:
    """Combine what the plugin and the tracers recorded in each process of a run, for the repository's own files."""
    coverage = PerTestCoverage(is_whole_project, used_coverage_py(run_folder), needs_coverage_py(run_folder))
    known_paths = _files_and_folder_listings(project)
    for activity_file in run_folder.glob(f"{ACTIVITY_FILE_PREFIX}*"):
        try:
            activity = Activity.read(activity_file)
        except ValueError:  # the process was killed while it wrote the file
            continue
        _add_activity(coverage, activity, known_paths)

    for context, file, lines in read_contexts(run_folder):
        path = file.removeprefix(f"{project.top}{os.sep}").replace(os.sep, "/")
        if path not in project.files:
            continue
        lines_by_path = coverage.lines.setdefault(context, {})
        if path in lines_by_path:  # from another process, or from an earlier record
            lines_by_path[path] = list({*lines_by_path[path], *lines})
        else:
            lines_by_path[path] = lines
    return coverage


def _files_and_folder_listings(project: Project) -> set[str]:
    paths = set(project.files)
    for path in project.files:
        paths.update(folder_listing_path(folder) for folder in parent_folders(path))
    return paths


def _add_activity(coverage: PerTestCoverage, activity: Activity, known_paths: set[str]) -> None:
    coverage.collected.update(map(TestId, activity.collected))
    coverage.untraceable.update(activity.untraceable)
    for name, seconds in activity.seconds.items():
        test = TestId(name)
        coverage.seconds[test] = coverage.seconds.get(test, 0) + seconds
    for name, fixture_names in activity.fixtures.items():
        coverage.fixtures.setdefault(TestId(name), set()).update(fixture_names)
    for context, paths in activity.opened.items():
        coverage.opened.setdefault(context, set()).update(known_paths.intersection(paths))

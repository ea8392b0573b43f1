"""What each test touched: in one run, line by line, and across runs, function by function."""

import json
import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from checks.core.paths import parent_folders
from checks.core.test_id import TestId
from checks.python.project import Project
from checks.runner.coverage_data import read_contexts

# Whatever ran did so in a context: that of a test function, of a test file as it was collected, or one of these.
IMPORT_CONTEXT = ""  # imports, which every later test may depend on
FIXTURE_CONTEXT_PREFIX = "fixture "  # and the name of one that outlives a test


def folder_listing_path(folder: str) -> str:
    """Returns the path under which the list of a folder's entries is recorded, as if it were a file."""
    return f"{folder}/"


@dataclass
class PerTestCoverage:
    """One run of a suite. A line is negative where a function that starts on it was entered."""

    collected: set[str] = field(default_factory=set)
    seconds: dict[str, float] = field(default_factory=dict)  # of each test function that ran
    fixtures: dict[str, set[str]] = field(default_factory=dict)
    lines: dict[str, dict[str, Sequence[int]]] = field(default_factory=dict)  # by context, then by path
    opened: dict[str, set[str]] = field(default_factory=dict)
    untraceable: set[str] = field(
        default_factory=set
    )  # contexts that did more than could be seen, such as start a program

    def contexts(self, test: str) -> Iterator[str]:
        yield test
        yield from (FIXTURE_CONTEXT_PREFIX + name for name in self.fixtures.get(test, ()))

    def tests_covering(self, path: str, lines: Collection[int]) -> list[str]:
        """The tests that ran one of these lines, or were collected with them, fastest first."""
        wanted = set(lines)
        hit = {context for context, files in self.lines.items() if not wanted.isdisjoint(files.get(path, ()))}
        return [
            test
            for test in self.tests_fastest_first
            if TestId(test).path in hit or not hit.isdisjoint(self.contexts(test))
        ]

    def runs_on_import(self, path: str, lines: Collection[int]) -> bool:
        return not set(lines).isdisjoint(self.lines.get(IMPORT_CONTEXT, {}).get(path, ()))

    @cached_property
    def tests_fastest_first(self) -> list[str]:
        return sorted(self.seconds, key=self.seconds.__getitem__)


def read_per_test_coverage(folder: Path, data_file: str, project: Project) -> PerTestCoverage:
    reach = PerTestCoverage()
    known = project.files | {folder_listing_path(parent) for path in project.files for parent in parent_folders(path)}
    for path in folder.glob("reach.*"):  # one for each worker
        with suppress(ValueError):  # it was killed as it wrote
            notes = json.loads(path.read_bytes())
            reach.collected.update(notes["collected"])
            reach.untraceable.update(notes["opaque"])
            for test, seconds in notes["seconds"].items():
                reach.seconds[test] = reach.seconds.get(test, 0) + seconds
            for test, names in notes["fixtures"].items():
                reach.fixtures.setdefault(test, set()).update(names)
            for context, paths in notes["opened"].items():
                reach.opened.setdefault(context, set()).update(known.intersection(paths))
    for context, file, lines in read_contexts(folder, data_file):
        name = file.removeprefix(f"{project.top}{os.sep}").replace(os.sep, "/")
        if name in project.files:
            files = reach.lines.setdefault(context, {})
            files[name] = list({*files[name], *lines}) if name in files else lines
    return reach

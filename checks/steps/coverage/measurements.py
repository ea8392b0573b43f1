"""Holds the coverage that was measured, and converts it to and from the `lines` of a CI job's JSON report.

A *flag* is a label, such as `GPU`, under which the coverage of some suites or reports is also shown on its own.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from checks.core.coverage import CoverageByPath, FileCoverage, LineBranches, merge_by_path
from checks.core.report import FileLines, Lines

NO_FLAG = ""


@dataclass(frozen=True)
class Measurements:
    """The coverage of the project's files, from our own test run, from CI jobs or from other tools' reports."""

    by_flag: Mapping[str, CoverageByPath]
    """A report that was given without a flag is under `NO_FLAG`."""
    languages: frozenset[str]
    """The programming languages that were measured. A file in one of these that has no coverage never ran."""
    omitted_paths: frozenset[str] = frozenset()
    """The files that the project's own coverage.py settings leave out."""
    unreported_files: CoverageByPath = field(default_factory=dict)
    """The changed Python files that no report lists, with all their statements missed."""
    is_external: bool = False
    """True if the coverage comes from other tools' reports, which may describe another version of the source."""
    is_patch_only: bool = False
    """True if only the changed statements and functions were measured, so that project coverage is unknown."""

    @cached_property
    def merged(self) -> CoverageByPath:
        """The coverage of all flags together."""
        return merge_by_path(*(files.items() for files in self.by_flag.values()))

    def to_report_lines(self) -> Lines:
        flags = {}
        for flag, files in self.by_flag.items():
            flags[flag] = {path: to_file_lines(file) for path, file in files.items()}
        return Lines(flags=flags, omitted=sorted(self.omitted_paths), patch_only=self.is_patch_only)


def merge_report_lines(
    reports: Sequence[Lines], keep_path: Callable[[str], bool] = lambda path: True
) -> dict[str, CoverageByPath]:
    """Merge the `lines` of several CI jobs' reports, and return the coverage of each flag."""
    files_by_flag: dict[str, list[tuple[str, FileCoverage]]] = {}
    for report in reports:
        for flag, lines_by_path in report.flags.items():
            files = files_by_flag.setdefault(flag, [])
            for path, lines in lines_by_path.items():
                if keep_path(path):
                    files.append((path, from_file_lines(lines)))
    return {flag: merge_by_path(files_by_flag[flag]) for flag in sorted(files_by_flag)}


def to_file_lines(file: FileCoverage) -> FileLines:
    branches = {line: (branches.total, sorted(branches.missing)) for line, branches in file.branches.items()}
    return FileLines(ran=sorted(file.ran), missed=sorted(file.missed), branches=branches)


def from_file_lines(lines: FileLines) -> FileCoverage:
    branches = {line: LineBranches(total, frozenset(missing)) for line, (total, missing) in lines.branches.items()}
    return FileCoverage.of(lines.ran, lines.missed, branches)

"""Records which lines of a source file ran and which branches were taken, whichever tool measured it."""

from array import array
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

MAX_BRANCHES_ON_A_LINE = 99_999
EXIT_BRANCH = ">exit"
"""The name of a branch that leaves the function."""


class LineBranches(NamedTuple):
    """The branches that start on one line: how many there are, and the names of those that were never taken.

    With names, two reports that each missed a different branch can be merged into a fully covered line. Tools identify
    branches in different ways, and the first character of a name says which way was used:

    - `>12` and `>exit` give the branch's destination, as coverage.py does.
    - `@0,1` gives a compiler's block number and branch number, as LCOV does.
    - `#0` is a placeholder, for a tool that only counts the branches.

    The names are stored in report JSON, so their spelling must not change.
    """

    total: int
    missing: frozenset[str]

    @classmethod
    def from_counts(cls, taken: int, total: int) -> Self:
        """Return the branches of a line for a tool that counts branches but does not name them."""
        if not 0 <= taken <= total <= MAX_BRANCHES_ON_A_LINE:
            raise ValueError(f"a line cannot have taken {taken} of {total} branches")
        return cls(total, frozenset(f"#{index}" for index in range(total - taken)))

    def merged(self, other: "LineBranches") -> "LineBranches":
        """Combine two measurements of the same line. A branch stays missing only if both missed it."""
        naming_schemes = {name[0] for name in self.missing | other.missing}
        if len(naming_schemes) > 1:
            # Names from different schemes cannot be compared, so the measurement that missed fewer branches is kept.
            return min(self, other, key=lambda branches: len(branches.missing))
        return LineBranches(max(self.total, other.total), self.missing & other.missing)


def branch_name_for_destination(line: int) -> str:
    """Return the name of the branch that leads to `line`. In coverage.py, a negative line is a function's exit."""
    return f">{line}" if line > 0 else EXIT_BRANCH


@dataclass(frozen=True, slots=True)
class FileCoverage:
    """The coverage of one file. Line numbers are held in unsorted arrays, because a large report has millions."""

    ran: "array[int]"
    missed: "array[int]"
    """The lines that could have run but did not."""
    branches: Mapping[int, LineBranches]
    """The branches, by the line on which they start."""

    @classmethod
    def of(cls, ran: Iterable[int], missed: Iterable[int], branches: Mapping[int, LineBranches] | None = None) -> Self:
        """Build the coverage of a file. A line that is listed as both run and missed counts as run."""
        ran_lines = set(ran)
        missed_lines = set(missed) - ran_lines
        return cls(array("I", ran_lines), array("I", missed_lines), branches or {})

    @property
    def partial(self) -> set[int]:
        """The lines that ran, but have a branch that was never taken."""
        with_missing_branch = {line for line, branches in self.branches.items() if branches.missing}
        return with_missing_branch.intersection(self.ran)

    def restricted_to(self, lines: Collection[int]) -> Self:
        """Return the coverage of these lines alone."""
        ran = (line for line in self.ran if line in lines)
        missed = (line for line in self.missed if line in lines)
        return self.of(ran, missed, {line: branches for line, branches in self.branches.items() if line in lines})

    @classmethod
    def merge_all(cls, parts: Sequence[Self]) -> Self:
        """Merge several measurements of one file. A line ran if it ran in any of them."""
        if len(parts) == 1:
            return parts[0]
        ran: set[int] = set()
        missed: set[int] = set()
        branches: dict[int, LineBranches] = {}
        for part in parts:
            ran_in_part = set(part.ran)
            for line, part_branches in part.branches.items():
                # A measurement in which the line never ran took none of its branches, so any other one replaces it.
                is_first_to_run_line = line in ran_in_part and line not in ran
                if line not in branches or is_first_to_run_line:
                    branches[line] = part_branches
                elif line in ran_in_part:
                    branches[line] = branches[line].merged(part_branches)
            ran |= ran_in_part
            missed.update(part.missed)
        return cls.of(ran, missed, branches)


CoverageByPath = dict[str, FileCoverage]
"""The coverage of several files, by their paths from the top of the repository."""


def merge_by_path(*sources: Iterable[tuple[str, FileCoverage]]) -> CoverageByPath:
    """Merge `(path, coverage)` pairs, so that each path has one `FileCoverage`."""
    parts_by_path = defaultdict(list)
    for source in sources:
        for path, file in source:
            parts_by_path[path].append(file)
    return {path: FileCoverage.merge_all(parts) for path, parts in parts_by_path.items()}


@dataclass(frozen=True)
class Trace:
    """The raw data that coverage.py recorded for one Python file.

    A trace says only what ran. To learn what did not run, coverage.py has to analyse it together with the source.
    """

    arcs: frozenset[tuple[int, int]] = frozenset()
    """Each arc is a jump from one line to the next. `-N` is the entry or exit of the code that starts on line N."""
    has_branches: bool = True
    """False if only lines were recorded. Line N is then stored as the arc `(N, N)`."""

    @classmethod
    def of_lines(cls, lines: Iterable[int]) -> Self:
        """Return the trace of a run without branch coverage."""
        return cls(frozenset((line, line) for line in lines), has_branches=False)

    @property
    def lines(self) -> set[int]:
        """The lines that ran."""
        lines: set[int] = set()
        for arc in self.arcs:
            lines.update(line for line in arc if line > 0)
        return lines

    def merged(self, other: "Trace") -> "Trace":
        """Combine two traces of the same file. If only one of them recorded branches, the result has none."""
        if self.has_branches == other.has_branches:
            return Trace(self.arcs | other.arcs, self.has_branches)
        return Trace.of_lines(self.lines | other.lines)


@dataclass(frozen=True)
class ParsedReport:
    """The content of one coverage report. Its file names are those of the machine that wrote it, and may repeat."""

    files: Sequence[tuple[str, FileCoverage]] = ()
    traces: Sequence[tuple[str, Trace]] = ()
    """A coverage.py data file has these instead of `files`."""
    source_folders: Sequence[str] = ()
    """The folders that the file names are relative to, if the report says."""

    @property
    def file_names(self) -> list[str]:
        return [name for name, _ in (*self.files, *self.traces)]


def format_line_ranges(lines: Iterable[int]) -> str:
    """Return line numbers with consecutive ones joined, such as `3, 7-9` for 3, 7, 8 and 9."""
    ranges: list[range] = []
    for line in sorted(lines):
        if ranges and line == ranges[-1].stop:
            ranges[-1] = range(ranges[-1].start, line + 1)
        else:
            ranges.append(range(line, line + 1))
    return ", ".join(_format_range(line_range) for line_range in ranges)


def _format_range(lines: range) -> str:
    return str(lines[0]) if len(lines) == 1 else f"{lines[0]}-{lines[-1]}"

"""Which lines of which files ran, whatever tool measured it."""

from array import array
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

MAX_BRANCHES_ON_A_LINE = 99_999


class Branch(NamedTuple):
    """The ways out of one line, and the names of those never taken.

    The first character of a name says how the tool counts, and names only compare within one kind: `>12` and
    `>exit` are destinations, `@0,1` is a compiler's numbering, and `#0` stands in where only a count is known.
    """

    total: int
    missing: frozenset[str]

    @classmethod
    def counted(cls, taken: int, total: int) -> "Branch":
        """Return the branches of a line for which a tool gives only counts."""
        if not 0 <= taken <= total <= MAX_BRANCHES_ON_A_LINE:
            raise ValueError(f"a line cannot have taken {taken} of {total} branches")
        return cls(total, frozenset(f"#{index}" for index in range(total - taken)))

    def merged(self, other: "Branch") -> "Branch":
        if len({name[0] for name in self.missing | other.missing}) > 1:
            return min(self, other, key=lambda branch: len(branch.missing))
        return Branch(max(self.total, other.total), self.missing & other.missing)


@dataclass(frozen=True, slots=True)
class FileCoverage:
    """Lines are held in arrays, because a large report has millions of them."""

    ran: "array[int]"
    missed: "array[int]"
    branches: Mapping[int, Branch]

    @classmethod
    def of(cls, ran: Iterable[int], missed: Iterable[int], branches: Mapping[int, Branch] | None = None) -> Self:
        executed = set(ran)
        return cls(array("I", executed), array("I", set(missed) - executed), branches or {})

    @property
    def partial(self) -> set[int]:
        """Lines that ran without taking every way out."""
        return {line for line, branch in self.branches.items() if branch.missing}.intersection(self.ran)

    @classmethod
    def merge_all(cls, parts: Sequence[Self]) -> Self:
        """Merge several measurements of one file. A line ran if it ran in any of them."""
        if len(parts) == 1:
            return parts[0]
        ran: set[int] = set()
        missed: set[int] = set()
        branches: dict[int, Branch] = {}
        for part in parts:
            part_ran = set(part.ran)
            for line, branch in part.branches.items():
                # What a report says of the branches of a line that it never ran adds nothing.
                if line not in branches or (line in part_ran and line not in ran):
                    branches[line] = branch
                elif line in part_ran:
                    branches[line] = branches[line].merged(branch)
            ran |= part_ran
            missed.update(part.missed)
        return cls.of(ran, missed, branches)


Measurement = dict[str, FileCoverage]  # by path


def merge_measurements(measurements: Iterable[Iterable[tuple[str, FileCoverage]]]) -> Measurement:
    parts_by_path = defaultdict(list)
    for measurement in measurements:
        for path, file in measurement:
            parts_by_path[path].append(file)
    return {path: FileCoverage.merge_all(parts) for path, parts in parts_by_path.items()}


def branch_name_for_line(line: int) -> str:
    """The name of a branch of coverage.py's, which numbers the way out of a function negatively."""
    return f">{line}" if line > 0 else ">exit"


@dataclass(frozen=True)
class Trace:
    """What coverage.py recorded in one Python file. It takes the source to turn this into statements."""

    steps: frozenset[tuple[int, int]] = frozenset()  # from line to line; (n, n) where branches were not recorded
    branches: bool = True

    def merged(self, other: "Trace") -> "Trace":
        if self.branches == other.branches:
            return Trace(self.steps | other.steps, self.branches)
        return Trace(frozenset((line, line) for step in self.steps | other.steps for line in step if line > 0), False)


@dataclass(frozen=True)
class RawReport:
    """One report, with files named as the machine that made it named them."""

    files: Sequence[tuple[str, FileCoverage]] = ()
    traces: Sequence[tuple[str, Trace]] = ()
    roots: Sequence[str] = ()  # the folders that the names are relative to, where the report says


def format_line_ranges(lines: Iterable[int]) -> str:
    """`3, 7-9` for 3, 7, 8 and 9."""
    runs: list[list[int]] = []
    for line in sorted(lines):
        if runs and line == runs[-1][1] + 1:
            runs[-1][1] = line
        else:
            runs.append([line, line])
    return ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)

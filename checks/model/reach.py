"""What each test touched: in one run, line by line, and across runs, function by function."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from checks.model.report import Part

# A unit is the part of a file that can change alone: the body of a function, by its name, or one of these.
MODULE = ""  # all that runs on import; and the whole of a file that is not Python
OPENED = "*"  # a file that was read as data, or a folder that was listed
DOCSTRING, SIGNATURE = "doc ", "def "  # and the name of a function: its declarations, which are made on import
Unit = tuple[str, str]  # a path, and that name
Outline = Mapping[str, str]  # a digest of each unit of one file
Edits = Mapping[str, Collection[str]]  # the units that differ, by path

# Whatever ran did so in a context: that of a test function, of a test file as it was collected, or one of these.
SHARED = ""  # imports, which every later test may depend on
FIXTURE = "fixture "  # and the name of one that outlives a test


def listing_of(folder: str) -> str:
    """Returns the path under which the list of a folder's entries is recorded, as if it were a file."""
    return f"{folder}/"


def declared(name: str) -> str:
    """The function of which a unit is a declaration, if it is one."""
    return name.partition(" ")[2]


def function_of(test: str) -> str:
    """A test's id without its parameters."""
    path, separator, name = test.partition("::")
    return path + separator + name.partition("[")[0]


def file_of(test: str) -> str:
    return test.partition("::")[0]


@dataclass
class Reach:
    """One run of a suite. A line is negative where a function that starts on it was entered."""

    collected: set[str] = field(default_factory=set)
    seconds: dict[str, float] = field(default_factory=dict)  # of each test function that ran
    fixtures: dict[str, set[str]] = field(default_factory=dict)
    lines: dict[str, dict[str, Sequence[int]]] = field(default_factory=dict)  # by context, then by path
    opened: dict[str, set[str]] = field(default_factory=dict)
    opaque: set[str] = field(default_factory=set)  # contexts that did more than could be seen, such as start a program

    def contexts(self, test: str) -> Iterator[str]:
        yield test
        yield from (FIXTURE + name for name in self.fixtures.get(test, ()))

    def running(self, path: str, lines: Collection[int]) -> list[str]:
        """The tests that ran one of these lines, or were collected with them, fastest first."""
        wanted = set(lines)
        hit = {context for context, files in self.lines.items() if not wanted.isdisjoint(files.get(path, ()))}
        return [test for test in self.fastest if file_of(test) in hit or not hit.isdisjoint(self.contexts(test))]

    def on_import(self, path: str, lines: Collection[int]) -> bool:
        return not set(lines).isdisjoint(self.lines.get(SHARED, {}).get(path, ()))

    @cached_property
    def fastest(self) -> list[str]:
        return sorted(self.seconds, key=self.seconds.__getitem__)


class Entry(Part):
    """One test function, as it last ran."""

    units: list[int]
    failed: bool = False
    opaque: bool = False


class Snapshot(Part):
    """The tests that last ran on one state of the tree. Numbers are places in `units`."""

    commit: str
    edited: dict[str, dict[str, str]]
    """The outline of each file that differed from the commit."""
    units: list[Unit]
    shared: list[int]
    collecting: dict[str, list[int]]
    tests: dict[str, Entry]


class SuiteMap(Part):
    key: str
    """Changes with the format, and with how the suite is run."""
    collected: Sequence[str] = ()
    snapshots: Sequence[Snapshot] = ()

"""The stored form of the test history, which records what each test executed when it last ran."""

from collections.abc import Sequence

from checks.core.report import JsonModel
from checks.python.units import Unit


class Entry(JsonModel):
    """One test function, as it last ran."""

    units: list[int]
    failed: bool = False
    opaque: bool = False


class Snapshot(JsonModel):
    """The tests that last ran on one state of the tree. Numbers are places in `units`."""

    commit: str
    edited: dict[str, dict[str, str]]
    """The outline of each file that differed from the commit."""
    units: list[Unit]
    shared: list[int]
    collecting: dict[str, list[int]]
    tests: dict[str, Entry]


class SuiteMap(JsonModel):
    key: str
    """Changes with the format, and with how the suite is run."""
    collected: Sequence[str] = ()
    snapshots: Sequence[Snapshot] = ()

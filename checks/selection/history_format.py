"""The stored form of a suite's test history. history.py explains what the history is for.

To keep the file small, a snapshot lists each unit (see python/units.py) once, and refers to it by its index.
"""

from collections.abc import Sequence

from checks.core.report import JsonModel
from checks.python.units import UnitId


class TestRecord(JsonModel):
    """What one test function used the last time that it ran, with all its parameters and fixtures."""

    units: list[int]
    failed: bool = False
    incomplete: bool = False
    """The test may depend on more than `units`, because it was skipped, or started a program or its own tracer."""


class Snapshot(JsonModel):
    """The tests that last ran on one state of the working tree."""

    commit: str
    uncommitted: dict[str, dict[str, str]]
    """The unit hashes of each file that differed from `commit`, by path."""
    units: list[UnitId]
    used_on_import: list[int]
    used_in_collection: dict[str, list[int]]
    """The units that ran while pytest collected each test file, for example to compute its parameters."""
    tests: dict[str, TestRecord]


class SuiteHistory(JsonModel):
    key: str
    """A hash of the format's version and of how the suite is run. A history with another key is discarded."""
    collected: Sequence[str] = ()
    """Every test function that the suite is known to have."""
    snapshots: Sequence[Snapshot] = ()
    """The oldest comes first. A test has a record in at most one of them."""

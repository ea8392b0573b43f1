"""Reads coverage.py's own data file, by the SQLite schema that it documents."""

import re
import sqlite3
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path

from checks.model.coverage import RawReport, Trace

NAME = "coverage.py's data"
OPENING = re.compile("SQLite format 3")
_SCHEMA = 7  # unchanged since coverage.py 5.0


def read(path: Path, encoding: str) -> RawReport:
    steps: dict[int, set[tuple[int, int]]] = defaultdict(set)
    try:
        with closing(sqlite3.connect(f"{path.absolute().as_uri()}?immutable=1", uri=True)) as data:
            if (found := data.execute("select version from coverage_schema").fetchone()) != (_SCHEMA,):
                raise ValueError(f"its schema is {found}, not {_SCHEMA}; export it with `coverage json`")
            meta = dict(data.execute("select key, value from meta"))
            names = dict(data.execute("select id, path from file"))
            for file, start, end in data.execute("select file_id, fromno, tono from arc"):
                steps[file].add((start, end))
            for file, numbits in data.execute("select file_id, numbits from line_bits"):
                lines = (8 * at + bit for at, byte in enumerate(numbits) if byte for bit in range(8) if byte >> bit & 1)
                steps[file].update((line, line) for line in lines)
    except sqlite3.Error as error:
        raise ValueError(str(error)) from None
    branches = meta.get("has_arcs") == "1"
    return RawReport(traces=[(name, Trace(frozenset(steps[file]), branches)) for file, name in names.items()])


def read_folder(folder: Path, name: str) -> Iterator[tuple[str, Trace]]:
    """The traces of a parallel run, in which each process writes a file of its own."""
    for path in folder.glob(f"{name}.*"):
        with suppress(ValueError):  # the process was killed as it wrote, and its lines count as missed
            yield from (entry for entry in read(path, "").traces if entry[1].steps)

"""Reads coverage.py's own data file, by the SQLite schema that it documents."""

import sqlite3
from array import array
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path

from checks.core.coverage import RawReport, Trace

NAME = "coverage.py's data"
_SCHEMA = 7  # unchanged since coverage.py 5.0


def recognises(opening: str) -> bool:
    return opening.startswith("SQLite format 3")


def _opened(path: Path) -> "closing[sqlite3.Connection]":
    return closing(sqlite3.connect(f"{path.absolute().as_uri()}?immutable=1", uri=True))


def read(path: Path, encoding: str) -> RawReport:
    steps: dict[int, set[tuple[int, int]]] = defaultdict(set)
    try:
        with _opened(path) as data:
            if (found := data.execute("select version from coverage_schema").fetchone()) != (_SCHEMA,):
                raise ValueError(f"its schema is {found}, not {_SCHEMA}; export it with `coverage json`")
            meta = dict(data.execute("select key, value from meta"))
            names = dict(data.execute("select id, path from file"))
            for file, start, end in data.execute("select distinct file_id, fromno, tono from arc"):
                steps[file].add((start, end))
            for file, numbits in data.execute("select file_id, numbits from line_bits"):
                lines = (8 * at + bit for at, byte in enumerate(numbits) if byte for bit in range(8) if byte >> bit & 1)
                steps[file].update((line, line) for line in lines)
    except sqlite3.Error as error:
        raise ValueError(str(error)) from None
    branches = meta.get("has_arcs") == "1"
    return RawReport(traces=[(name, Trace(frozenset(steps[file]), branches)) for file, name in names.items()])


def read_traces(folder: Path, name: str) -> Iterator[tuple[str, Trace]]:
    """The traces of a parallel run, in which each process writes a file of its own."""
    for path in folder.glob(f"{name}.*"):
        with suppress(ValueError):  # the process was killed as it wrote, and its lines count as missed
            yield from (entry for entry in read(path, "").traces if entry[1].steps)


def read_contexts(folder: Path, name: str) -> Iterator[tuple[str, str, "array[int]"]]:
    """Of such a run: a context, a file, and the lines that it left there. It entered a function by a negative one."""
    query = """select context.context, file.path, lines from
        (select context_id, file_id, group_concat(distinct fromno) as lines from arc group by file_id, context_id)
        join context on context.id = context_id join file on file.id = file_id"""
    for path in folder.glob(f"{name}.*"):
        with suppress(sqlite3.Error), _opened(path) as data:
            for context, file, lines in data.execute(query):
                yield context, file, array("i", map(int, lines.split(",")))

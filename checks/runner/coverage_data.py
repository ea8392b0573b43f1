"""Reads the data files that coverage.py writes as it measures a program, such as `.coverage`.

A *context* is coverage.py's label for a part of a run. Our pytest plugin starts a new context for each test, so the
data says which test ran which line. In a *parallel run*, each process writes a data file of its own.
"""

import shutil
from array import array
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from checks.core.coverage import Trace
from checks.core.temporary import temporary_folder

if TYPE_CHECKING:
    from coverage import CoverageData

_DEFAULT_CONTEXT = ""  # our pytest plugin records imports in this context


def read_data_file(path: Path) -> dict[str, Trace]:
    """Return the trace of each file that a data file lists. Raise ValueError if the data file is damaged."""
    traces = {}
    with _open_data_file(path) as data:
        for file in sorted(data.measured_files()):
            if data.has_arcs():
                traces[file] = Trace(frozenset(data.arcs(file) or ()))
            else:
                traces[file] = Trace.of_lines(data.lines(file) or ())
    return traces


def read_traces(folder: Path, base_name: str) -> Iterator[tuple[str, Trace]]:
    """Yield the absolute path and the trace of each file that ran, once for each process of a parallel run."""
    for path in folder.glob(f"{base_name}.*"):
        # A process that was killed while it wrote leaves a damaged file. Its lines count as missed.
        with suppress(ValueError, OSError):
            for file, trace in read_data_file(path).items():
                if trace.arcs:
                    yield file, trace


def read_contexts(folder: Path, base_name: str) -> Iterator[tuple[str, str, "array[int]"]]:
    """Yield a context, a file's absolute path, and the lines of that file that ran in the context, for a parallel run.

    The lines also include `-N` if the context called the function that starts on line N. For a one-line function, that
    is the only way to tell a call from the definition.
    """
    for path in folder.glob(f"{base_name}.*"):
        with suppress(ValueError, OSError), _open_data_file(path) as data:
            for file in data.measured_files():
                for context, lines in _lines_by_context(data, file).items():
                    yield context, file, lines


def _lines_by_context(data: "CoverageData", file: str) -> dict[str, "array[int]"]:
    # coverage.py gives the lines of all contexts in one query, but their arcs only in one query for each context, which
    # would take minutes for a large suite. So a context counts as calling a function if it ran a line at which that
    # function was entered.
    data.set_query_contexts(None)
    calls_by_line = defaultdict(list)
    for start, end in data.arcs(file) or ():
        if start < 0:
            calls_by_line[end].append(start)

    lines_by_context: dict[str, array[int]] = defaultdict(lambda: array("i"))
    for line, contexts in data.contexts_by_lineno(file).items():
        line_and_calls = array("i", [line, *calls_by_line[line]])
        for context in contexts:
            lines_by_context[context].extend(line_and_calls)

    # By that rule, an import would seem to call every one-line function that it defines. So its own arcs are read.
    if _DEFAULT_CONTEXT in lines_by_context:
        data.set_query_context(_DEFAULT_CONTEXT)
        calls = {start for start, _ in data.arcs(file) or () if start < 0}
        lines = {line for line in lines_by_context[_DEFAULT_CONTEXT] if line > 0}
        lines_by_context[_DEFAULT_CONTEXT] = array("i", lines | calls)
    return lines_by_context


@contextmanager
def _open_data_file(path: Path) -> Iterator["CoverageData"]:
    """Open a copy of a data file. Raise ValueError if coverage.py cannot read it.

    The file may come from another machine or from sandboxed code. coverage.py opens it for writing, so it would add its
    tables to any other SQLite database, and SQLite would act on a journal file that lies beside it.
    """
    # These imports are slow, and most commands read no data file.
    import sqlite3

    from coverage import CoverageData, CoverageException

    with temporary_folder() as folder:
        copy = shutil.copyfile(path, folder / "data")
        try:
            data = CoverageData(copy)
            data.read()
            # A forked child writes its arcs without marking the file as branch data, and coverage.py then ignores
            # them. Adding no arcs sets that mark.
            if not data.has_arcs() and any(data.arcs(file) for file in data.measured_files()):
                data.add_arcs({})
            yield data
        except (CoverageException, sqlite3.Error) as error:
            raise ValueError(str(error).replace(str(copy), path.name)) from None

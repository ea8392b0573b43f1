"""Joins what coverage.py and the change tracer recorded in one run. Either may have measured any of its processes."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from checks.core.coverage import Trace
from checks.runner import coverage_data
from checks.runner.change_tracer_data import read_recorded_arcs
from checks.runner.tracer import DATA_FILE
from checks.standalone.paddock_checks_tracer.recording import INCOMPLETE_FILE


def used_coverage_py(run_folder: Path) -> bool:
    return any(run_folder.glob(f"{DATA_FILE}.*"))


def needs_coverage_py(run_folder: Path) -> bool:
    return (run_folder / INCOMPLETE_FILE).exists()


def read_traces(run_folder: Path) -> Iterator[tuple[str, Trace]]:
    """Yield the absolute path and a trace of each file that ran. A file may have several traces."""
    yield from coverage_data.read_traces(run_folder, DATA_FILE)
    arcs_by_file: dict[str, set[tuple[int, int]]] = defaultdict(set)
    for recorded in read_recorded_arcs(run_folder):
        arcs_by_file[recorded.file].update(recorded.arcs)
    for file, arcs in arcs_by_file.items():
        yield file, Trace(frozenset(arcs))


def read_contexts(run_folder: Path) -> Iterator[tuple[str, str, Sequence[int]]]:
    """Yield a context, a file's absolute path and some lines that ran there, as `coverage_data.read_contexts` does."""
    yield from coverage_data.read_contexts(run_folder, DATA_FILE)
    for recorded in read_recorded_arcs(run_folder):
        yield recorded.context, recorded.file, recorded.lines_and_calls

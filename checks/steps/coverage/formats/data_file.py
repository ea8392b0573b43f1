"""Reads coverage.py's own data file, which is usually named `.coverage`."""

from pathlib import Path

from checks.core.coverage import ParsedReport
from checks.runner.coverage_data import read_data_file

NAME = "a coverage.py data file"


def recognises(opening: str) -> bool:
    return opening.startswith("SQLite format 3")


def read(path: Path, encoding: str) -> ParsedReport:
    return ParsedReport(traces=list(read_data_file(path).items()))

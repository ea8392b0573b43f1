"""Reads the coverage reports that `checks coverage` is given. A report's content decides its format, never its name.

Each format is a module that satisfies `ReportFormat` and is listed in `_FORMATS`.
"""

import json
import shutil
import sys
from pathlib import Path
from typing import Protocol

from checks.core.coverage import ParsedReport
from checks.core.errors import CannotCheck
from checks.core.files import STDIN
from checks.core.temporary import temporary_folder
from checks.steps.coverage.formats import clover, cobertura, coverage_json, data_file, go_profile, jacoco, lcov


class ReportFormat(Protocol):
    NAME: str
    """The format's name in error messages."""

    def recognises(self, opening: str) -> bool:
        """Return whether a report that starts with the text `opening` is in this format."""

    def read(self, path: Path, encoding: str) -> ParsedReport:
        """Parse a report. If it is damaged, raise a ValueError whose text can follow "Cannot read FILE: "."""


# Cobertura comes last, because it accepts any XML that the other formats did not recognise.
_FORMATS: tuple[ReportFormat, ...] = (data_file, coverage_json, lcov, go_profile, jacoco, clover, cobertura)
_MAX_REPORT_GIB = 2
_OPENING_BYTES = 4096
_SUPPORTED_FORMATS_ADVICE = (
    "Give the report of a test run that finished. The supported formats are coverage.py's data file and JSON, LCOV, "
    "Go coverage profiles, and Cobertura, JaCoCo and Clover XML."
)


def read_report(path: Path) -> ParsedReport:
    """Read a coverage report from a file, from a pipe, or from standard input if `path` is `-`."""
    is_pipe = path == STDIN or (path.exists() and not path.is_file() and not path.is_dir())
    label = "on standard input" if path == STDIN else str(path)
    try:
        if not is_pipe:
            return _read_file(path, label)
        # A pipe can be read only once, but a report is read twice: to find its format, and to parse it.
        with temporary_folder() as folder:
            copy = folder / "report"
            pipe = sys.stdin.buffer if path == STDIN else path.open("rb")
            with pipe, copy.open("wb") as file:
                shutil.copyfileobj(pipe, file)
            return _read_file(copy, label)
    except OSError as error:
        raise CannotCheck(
            f"Cannot read the coverage report {label}: {error.strerror}.",
            "Check the path, and that the test run wrote its report there.",
        ) from None


def _read_file(path: Path, label: str) -> ParsedReport:
    if path.stat().st_size > _MAX_REPORT_GIB * 1024**3:
        raise CannotCheck(
            f"The coverage report {label} is larger than {_MAX_REPORT_GIB} GiB.",
            "Split it into smaller reports and give all of them. `checks coverage` merges them.",
        )
    with path.open("rb") as file:
        first_bytes = file.read(_OPENING_BYTES)
    encoding = json.detect_encoding(first_bytes)  # PowerShell writes UTF-16 when it redirects output
    report_format = _find_format(first_bytes.decode(encoding, errors="replace").lstrip(), label)
    try:
        report = report_format.read(path, encoding)
    except (ValueError, OverflowError) as error:
        cause = f"Cannot read the coverage report {label} as {report_format.NAME}: {error}."
        raise CannotCheck(cause, _SUPPORTED_FORMATS_ADVICE) from None
    if not report.files and not report.traces:
        raise CannotCheck(
            f"The coverage report {label} lists no files.", "Check that the tests ran with coverage turned on."
        )
    return report


def _find_format(opening: str, label: str) -> ReportFormat:
    if not opening:
        raise CannotCheck(f"The coverage report {label} is empty.", _SUPPORTED_FORMATS_ADVICE)
    for report_format in _FORMATS:
        if report_format.recognises(opening):
            return report_format
    raise CannotCheck(f"The coverage report {label} is in no known format.", _SUPPORTED_FORMATS_ADVICE)

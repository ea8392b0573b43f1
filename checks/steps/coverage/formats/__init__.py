"""Reads coverage reports made elsewhere. The format is told from the content, never from the name."""

import json
import shutil
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from checks.core.coverage import RawReport
from checks.core.errors import CannotCheck
from checks.core.files import STDIN
from checks.core.temporary import temporary_folder
from checks.runner import coverage_data
from checks.steps.coverage.formats import clover, cobertura, coverage_json, go_profile, jacoco, lcov

MAX_REPORT_BYTES = 2 << 30
_LARGE_BYTES = 4 << 20
_FORMATS = (coverage_data, coverage_json, lcov, go_profile, jacoco, clover, cobertura)  # Cobertura takes any other XML
_ACCEPTED = (
    "Give coverage.py's data file or JSON, LCOV, a Go profile, or Cobertura, JaCoCo or Clover XML, "
    "written by a run that finished."
)


def read_in_background(paths: Sequence[Path]) -> list[Callable[[], RawReport]]:
    """For each report, a way to get it. Large ones are read in another process while the caller goes on."""
    large = [path for path in paths if path != STDIN and path.is_file() and path.stat().st_size > _LARGE_BYTES]
    begun = {}
    if large:
        from concurrent.futures import ProcessPoolExecutor

        with suppress(OSError, NotImplementedError):  # a sandbox may have no semaphores
            pool = ProcessPoolExecutor(1)
            begun = {path: pool.submit(read_report, path) for path in large}
            pool.shutdown(wait=False)
    return [begun[path].result if path in begun else partial(read_report, path) for path in paths]


def read_report(path: Path) -> RawReport:
    if path != STDIN and (path.is_file() or path.is_dir() or not path.exists()):
        return _read(path, str(path))
    with temporary_folder() as folder:  # a pipe can be read only once
        copy = Path(folder, "report")
        with copy.open("wb") as file, sys.stdin.buffer if path == STDIN else path.open("rb") as pipe:
            shutil.copyfileobj(pipe, file)
        return _read(copy, "on standard input" if path == STDIN else str(path))


def _read(path: Path, name: str) -> RawReport:
    try:
        if path.stat().st_size > MAX_REPORT_BYTES:
            raise CannotCheck(f"The coverage report {name} is larger than 2 GiB.", "Split it; several are merged.")
        with path.open("rb") as file:
            head = file.read(4096)
        encoding = json.detect_encoding(head)
        opening = head.decode(encoding, errors="replace").lstrip()
        for reader in _FORMATS:
            if reader.recognises(opening):
                try:
                    report: RawReport = reader.read(path, encoding)
                except (ValueError, OverflowError) as error:
                    raise CannotCheck(f"Cannot read {name} as {reader.NAME}: {error}.", _ACCEPTED) from None
                if not report.files and not report.traces:
                    raise CannotCheck(
                        f"The coverage report {name} lists no files.", "Check that the tests ran under coverage."
                    )
                return report
    except OSError as error:
        raise CannotCheck(f"Cannot read the coverage report {name}: {error.strerror}.", _ACCEPTED) from None
    raise CannotCheck(f"The coverage report {name} is {'in no known format' if opening else 'empty'}.", _ACCEPTED)

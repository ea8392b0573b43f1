"""Reads the coverage profile that `go test -coverprofile` writes. After its `mode:` line, each line is one block."""

import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from checks.core.coverage import FileCoverage, LineBranches, ParsedReport

NAME = "a Go coverage profile"
_MAX_BLOCK_LINES = 1_000_000  # a longer block must come from a damaged number, and its lines would fill the memory
_MODE_LINES = ("mode: set", "mode: count", "mode: atomic")
# Matches `example.com/shop/sign.go:4.11,6.3 1 0`.
_BLOCK_LINE = re.compile(
    r"(?P<file>.+):(?P<first_line>\d+)\.(?P<first_column>\d+),(?P<last_line>\d+)\.(?P<last_column>\d+)"
    r" (?P<statements>\d+) (?P<runs>\d+)"
)


class _Block(NamedTuple):
    """The position of a run of statements that always execute together."""

    first_line: int
    first_column: int
    last_line: int
    last_column: int


def recognises(opening: str) -> bool:
    return opening.startswith(_MODE_LINES)


def read(path: Path, encoding: str) -> ParsedReport:
    """Parse a profile. Its files are named by their import path, as in `example.com/shop/sign.go`."""
    has_run_by_file: dict[str, dict[_Block, bool]] = defaultdict(dict)
    with path.open(encoding=encoding, errors="surrogateescape") as file:
        for number, line in enumerate(map(str.strip, file), start=1):
            if not line or line in _MODE_LINES:  # profiles that were joined with `cat` have several `mode:` lines
                continue
            match = _BLOCK_LINE.fullmatch(line)
            if match is None:
                raise ValueError(f"line {number} is not of the form `file:line.column,line.column statements count`")
            block = _Block(*map(int, match.group(*_Block._fields)))
            if not 0 <= block.last_line - block.first_line < _MAX_BLOCK_LINES:
                raise ValueError(f"the block on line {number} cannot span lines {block.first_line}-{block.last_line}")
            has_run = has_run_by_file[match["file"]]
            if int(match["statements"]):
                # A block is listed once for each package whose tests measured it.
                has_run[block] = has_run.get(block, False) or int(match["runs"]) > 0
    return ParsedReport(files=[(name, _file_coverage(has_run)) for name, has_run in has_run_by_file.items()])


def _file_coverage(has_run: Mapping[_Block, bool]) -> FileCoverage:
    """Turn blocks into lines. A line ran if any block on it ran."""
    ran: set[int] = set()
    missed: set[int] = set()
    for block, block_ran in has_run.items():
        lines = range(block.first_line, block.last_line + 1)
        if block_ran:
            ran.update(lines)
        else:
            missed.update(lines)

    # A line that ran is partial if it also holds a whole block that did not, as in `if n == 0 { return 0 }`.
    branches = {}
    for block, block_ran in has_run.items():
        if not block_ran and block.first_line == block.last_line and block.first_line in ran:
            branches[block.first_line] = LineBranches.from_counts(taken=1, total=2)
    return FileCoverage.of(ran, missed, branches)

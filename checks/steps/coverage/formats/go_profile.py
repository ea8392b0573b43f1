"""Reads the profile that `go test -coverprofile` writes."""

import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from checks.core.coverage import Branch, FileCoverage, RawReport

NAME = "a Go coverage profile"
MAX_BLOCK_LINES = 1_000_000  # a longer block is a damaged number, and its lines would fill the memory
_MODES = ("mode: set", "mode: count", "mode: atomic")
_ENTRY = re.compile(r"(.+):(\d+)\.(\d+),(\d+)\.(\d+) (\d+) (\d+)")


class _Block(NamedTuple):
    """Statements that always run together."""

    first_line: int
    first_column: int
    last_line: int
    last_column: int


def recognises(opening: str) -> bool:
    return opening.startswith(_MODES)


def read(path: Path, encoding: str) -> RawReport:
    """Files are named by their import path. A block is listed once for each package whose tests measured it."""
    has_run: dict[str, dict[_Block, bool]] = defaultdict(dict)
    with path.open(encoding=encoding, errors="surrogateescape") as file:
        for number, line in enumerate(map(str.strip, file), 1):
            if not line or line in _MODES:  # profiles are often joined with `cat`
                continue
            entry = _ENTRY.fullmatch(line)
            if entry is None:
                raise ValueError(f"line {number} is not of the form `file:line.column,line.column statements count`")
            *position, statements, runs = map(int, entry.groups()[1:])
            block, blocks = _Block(*position), has_run[entry[1]]
            if not 0 <= block.last_line - block.first_line < MAX_BLOCK_LINES:
                raise ValueError(
                    f"the block on line {number} cannot reach from {block.first_line} to {block.last_line}"
                )
            if statements:
                blocks[block] = blocks.get(block, False) or runs > 0
    return RawReport(files=[(name, _file_coverage(blocks)) for name, blocks in has_run.items()])


def _file_coverage(has_run: Mapping[_Block, bool]) -> FileCoverage:
    """A line ran if any block on it did, and is partial if it also holds the whole of a block that did not."""
    ran: set[int] = set()
    missed: set[int] = set()
    for block, block_ran in has_run.items():
        lines = ran if block_ran else missed
        lines.update(range(block.first_line, block.last_line + 1))
    branches = {}
    for block, block_ran in has_run.items():
        if not block_ran and block.first_line == block.last_line and block.first_line in ran:
            branches[block.first_line] = Branch.counted(taken=1, total=2)
    return FileCoverage.of(ran, missed, branches)

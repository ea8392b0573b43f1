"""Reads LCOV tracefiles, which hold one record for each source file.

    SF:shop/cart.c        the source file
    DA:2,5                line 2 ran five times
    BRDA:2,0,1,0          on line 2, branch 1 of block 0 was taken zero times
    end_of_record

Each pattern below searches a whole record at once, because a loop over millions of lines would be slow.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from checks.core.coverage import EXIT_BRANCH, FileCoverage, LineBranches, ParsedReport, branch_name_for_destination

NAME = "LCOV"
_OPENING = re.compile(r"(?:#.*\s+)*(?:TN|SF):")  # any comments, and then `TN:test name` or `SF:file`
_SOURCE_FILE = re.compile(r"^[ \t]*SF:(?P<name>.+)", re.MULTILINE)  # `SF:shop/cart.c`
_ANY_LINE = re.compile(r"\n[ \t]*DA:")
_LINE_THAT_RAN = re.compile(r"\n[ \t]*DA:(?P<line>\d+),[1-9]")  # `DA:2,5`
_MISSED_LINE = re.compile(r"\n[ \t]*DA:(?P<line>\d+),[-0]")  # `DA:2,0`, or a negative count
# Matches `BRDA:2,0,1,5` and `BRDA:2,0,jump to line 3,-`. The count is `-` if the line never ran.
_BRANCH = re.compile(r"\n[ \t]*BRDA:(?P<line>\d+),(?P<block>\w+),(?P<label>.*),(?P<count_start>[-\d])")
_CHUNK_CHARACTERS = 1024**2
_MAX_RECORD_CHARACTERS = 256 * 1024**2


def recognises(opening: str) -> bool:
    return _OPENING.match(opening) is not None


def read(path: Path, encoding: str) -> ParsedReport:
    return ParsedReport(files=[_parse_record(record) for record in _iter_records(path, encoding)])


def _iter_records(path: Path, encoding: str) -> Iterator[str]:
    """Yield the text of each record, without holding the whole file in memory."""
    unfinished_record = ""
    with path.open(encoding=encoding, errors="surrogateescape") as file:
        while len(unfinished_record) < _MAX_RECORD_CHARACTERS:
            # The chunk grows with a long record, so that the record is not searched again for every megabyte.
            chunk = file.read(max(_CHUNK_CHARACTERS, len(unfinished_record)))
            if not chunk:
                break
            *records, unfinished_record = (unfinished_record + chunk).split("end_of_record")
            yield from records
    if _SOURCE_FILE.search(unfinished_record):
        raise ValueError("its last record has no `end_of_record`, so the file was cut short")


def _parse_record(record: str) -> tuple[str, FileCoverage]:
    """Return the name of a record's source file, and its coverage."""
    names = _SOURCE_FILE.findall(record)
    if len(names) != 1:
        raise ValueError(f"a record has {len(names)} `SF:` lines, where one was expected")
    name = names[0].strip()
    ran = _LINE_THAT_RAN.findall(record)
    missed = _MISSED_LINE.findall(record)
    if len(ran) + len(missed) != len(_ANY_LINE.findall(record)):
        raise ValueError(f"a `DA:` line of {name} is not of the form `DA:line,count`")
    return name, FileCoverage.of(map(int, ran), map(int, missed), _parse_branches(record))


def _parse_branches(record: str) -> dict[int, LineBranches]:
    was_taken_by_line: dict[int, dict[str, bool]] = defaultdict(dict)
    for line, block, label, count_start in _BRANCH.findall(record):
        if block.startswith("e"):  # LCOV marks the branches of exceptions so, and no test is expected to take them
            continue
        was_taken = was_taken_by_line[int(line)]
        name = _branch_name(block, label)
        was_taken[name] = was_taken.get(name, False) or count_start not in ("-", "0")

    branches = {}
    for line, was_taken in was_taken_by_line.items():
        missing = frozenset(name for name, taken in was_taken.items() if not taken)
        branches[line] = LineBranches(len(was_taken), missing)
    return branches


def _branch_name(block: str, label: str) -> str:
    """Return a branch's name, as `LineBranches` defines it."""
    # coverage.py labels a branch with its destination, so it can be merged with the same branch in another format.
    if label.startswith("jump to line "):
        return branch_name_for_destination(int(label.removeprefix("jump to line ")))
    if label.startswith(("exit ", "return ")):
        return EXIT_BRANCH
    return f"@{block},{label}"

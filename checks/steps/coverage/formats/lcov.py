"""Reads LCOV tracefiles."""

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from checks.core.coverage import Branch, FileCoverage, RawReport

NAME = "LCOV"
_OPENING = re.compile(r"(#.*\s+)*(TN|SF):")
_SOURCE = re.compile(r"^[ \t]*SF:(.+)", re.MULTILINE)
_RAN = re.compile(r"\n[ \t]*DA:(\d+),[1-9]")
_MISSED = re.compile(r"\n[ \t]*DA:(\d+),[-0]")
_BRANCH = re.compile(r"\n[ \t]*BRDA:(\d+),(\w+),(.*),([-\d])")
_MAX_RECORD_CHARACTERS = 256 << 20


def recognises(opening: str) -> bool:
    return bool(_OPENING.match(opening))


def read(path: Path, encoding: str) -> RawReport:
    return RawReport(files=[_file(record) for record in _records(path, encoding)])


def _records(path: Path, encoding: str) -> Iterator[str]:
    rest = ""
    with path.open(encoding=encoding, errors="surrogateescape") as file:
        while len(rest) < _MAX_RECORD_CHARACTERS and (chunk := file.read(max(1 << 20, len(rest)))):
            *records, rest = (rest + chunk).split("end_of_record")
            yield from records
    if _SOURCE.search(rest):
        raise ValueError("its last record has no `end_of_record`, so the file was cut short")


def _file(record: str) -> tuple[str, FileCoverage]:
    if len(names := _SOURCE.findall(record)) != 1:
        raise ValueError(f"a record has {len(names)} `SF:` lines, where one was expected")
    ran, missed = _RAN.findall(record), _MISSED.findall(record)
    if len(ran) + len(missed) != len(re.findall(r"\n[ \t]*DA:", record)):
        raise ValueError(f"a `DA:` line of {names[0]} is not of the form `DA:line,count`")
    ways: dict[int, dict[str, bool]] = defaultdict(dict)
    for line, block, label, count in _BRANCH.findall(record):
        if not block.startswith("e"):  # the edge of an exception, which no test is expected to take
            way, known = _way(block, label), ways[int(line)]
            known[way] = known.get(way, False) or count not in "-0"
    branches = {
        line: Branch(len(known), frozenset(way for way, taken in known.items() if not taken))
        for line, known in ways.items()
    }
    return names[0].strip(), FileCoverage.of(map(int, ran), map(int, missed), branches)


def _way(block: str, label: str) -> str:
    """coverage.py describes a branch in words, which lets it be matched with the same branch in its other formats."""
    if label.startswith("jump to line "):
        return ">" + label.removeprefix("jump to line ")
    return ">exit" if label.startswith(("exit ", "return ")) else f"@{block},{label}"

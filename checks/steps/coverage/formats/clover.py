"""Reads Clover XML, as OpenClover, PHPUnit, Istanbul (Jest, Vitest, nyc) and gcovr write it."""

from collections import Counter
from pathlib import Path
from typing import Any

from checks.core.coverage import Branch, FileCoverage, RawReport
from checks.steps.coverage.formats.xml_report import attribute, count, elements, first_tags

NAME = "Clover XML"


def recognises(opening: str) -> bool:
    return first_tags(opening) == ["coverage", "project"]


def read(path: Path, encoding: str) -> RawReport:
    files = []
    for file in elements(path, "file"):
        is_test = next(file.iterancestors("testproject"), None) is not None
        if not is_test:
            files.append((file.get("path") or attribute(file, "name"), _file_coverage(file)))
    return RawReport(files=files)


def _file_coverage(file: Any) -> FileCoverage:
    ran, missed = [], []
    taken_branches: Counter[int] = Counter()
    all_branches: Counter[int] = Counter()
    for line in file.iterfind("line"):
        number = int(attribute(line, "num"))
        if line.get("type") == "cond":
            has_run, taken, total = _condition(line)
            taken_branches[number] += taken
            all_branches[number] += total
        else:
            has_run = count(line, "count") > 0
        if has_run:
            ran.append(number)
        else:
            missed.append(number)
    branches = {number: Branch.counted(taken_branches[number], total) for number, total in all_branches.items()}
    return FileCoverage.of(ran, missed, branches)


def _condition(line: Any) -> tuple[bool, int, int]:
    """Return whether a condition ran, how many of its branches were taken, and how many it has.

    OpenClover counts how often the condition was true and how often it was false. Istanbul, which alone also gives
    `count`, puts the numbers of taken and of missed branches into the same two attributes.
    """
    true_count, false_count = count(line, "truecount"), count(line, "falsecount")
    if "count" in line.attrib:
        return count(line, "count") > 0, true_count, true_count + false_count
    taken = (true_count > 0) + (false_count > 0)
    return taken > 0, taken, 2

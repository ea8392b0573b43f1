"""Reads Clover XML, as OpenClover, PHPUnit, Istanbul (Jest, Vitest, nyc) and gcovr write it.

<coverage><project>
  <file name="Cart.java" path="/ci/src/Cart.java">
    <line num="1" type="stmt" count="9"/>
    <line num="1" type="cond" truecount="4" falsecount="5"/>
"""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from checks.core.coverage import FileCoverage, LineBranches, ParsedReport
from checks.steps.coverage.formats.xml_report import (
    Element,
    counter_attribute,
    iter_elements,
    opening_tags,
    required_attribute,
)

NAME = "Clover XML"


@dataclass(frozen=True)
class _Condition:
    """The content of a `<line type="cond">` element. One line of source may have several."""

    has_run: bool
    taken_branches: int
    total_branches: int


def recognises(opening: str) -> bool:
    return opening_tags(opening)[:2] == ["coverage", "project"]


def read(path: Path, encoding: str) -> ParsedReport:
    files = []
    for file in iter_elements(path, "file"):
        is_test_code = next(file.iterancestors("testproject"), None) is not None
        if not is_test_code:
            name = file.get("path") or required_attribute(file, "name")
            files.append((name, _file_coverage(file)))
    return ParsedReport(files=files)


def _file_coverage(file: Element) -> FileCoverage:
    ran = []
    missed = []
    taken_branches: Counter[int] = Counter()
    total_branches: Counter[int] = Counter()
    for line in file.iterfind("line"):
        number = int(required_attribute(line, "num"))
        if line.get("type") == "cond":
            condition = _read_condition(line)
            has_run = condition.has_run
            taken_branches[number] += condition.taken_branches
            total_branches[number] += condition.total_branches
        else:
            has_run = counter_attribute(line, "count") > 0
        if has_run:
            ran.append(number)
        else:
            missed.append(number)

    branches = {}
    for number, total in total_branches.items():
        branches[number] = LineBranches.from_counts(taken_branches[number], total)
    return FileCoverage.of(ran, missed, branches)


def _read_condition(line: Element) -> _Condition:
    true_count = counter_attribute(line, "truecount")
    false_count = counter_attribute(line, "falsecount")
    if "count" in line.attrib:
        # Only Istanbul writes `count` here. It uses the other two for the numbers of taken and of missed branches.
        has_run = counter_attribute(line, "count") > 0
        return _Condition(has_run, taken_branches=true_count, total_branches=true_count + false_count)
    # OpenClover counts how often the condition was true, and how often it was false.
    taken_branches = sum(1 for count in (true_count, false_count) if count > 0)
    return _Condition(has_run=taken_branches > 0, taken_branches=taken_branches, total_branches=2)

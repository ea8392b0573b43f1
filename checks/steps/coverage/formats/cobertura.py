"""Reads Cobertura XML, as coverage.py, gcovr and most other tools write it.

<coverage>
  <sources><source>/ci/shop</source></sources>
  <packages><package><classes>
    <class filename="shop/cart.py"><lines>
      <line number="2" hits="1" condition-coverage="50% (1/2)" missing-branches="3"/>
"""

import re
from functools import lru_cache
from pathlib import Path

from checks.core.coverage import FileCoverage, LineBranches, ParsedReport
from checks.steps.coverage.formats.xml_report import Element, iter_elements, root_tag

NAME = "Cobertura XML"
_BRANCH_COUNTS = re.compile(r"\((?P<taken>\d{1,5})/(?P<total>\d{1,5})\)")  # the `(1/2)` in `50% (1/2)`


def recognises(opening: str) -> bool:
    return opening.startswith("<")


def read(path: Path, encoding: str) -> ParsedReport:
    source_folders = []
    files = []
    has_packages = False
    for element in iter_elements(path, "source", "class", "packages"):
        if element.tag == "source":
            source_folders.append((element.text or "").strip())
        elif element.tag == "packages":
            has_packages = True
        elif element.get("filename"):
            files.append((element.get("filename"), class_coverage(element)))

    root = root_tag(path)
    if root != "coverage" or not has_packages:
        raise ValueError(f"it holds <{root}>, where <coverage> with <packages> was expected")
    return ParsedReport(files=files, source_folders=source_folders)


def class_coverage(class_element: Element) -> FileCoverage:
    """Return the coverage in a `<class>` element, which describes a whole source file or a part of one."""
    # Most tools list a line under both its class and its method, but some list it under only one of them.
    parts = [_lines_coverage(lines_element) for lines_element in class_element.iter("lines")]
    return FileCoverage.merge_all(parts)


def _lines_coverage(lines_element: Element) -> FileCoverage:
    ran = []
    missed = []
    branches = {}
    for line in lines_element.iterchildren("line"):
        try:
            number = int(line.get("number"))
            hits = float(line.get("hits"))  # some tools write large counts as `1e+06`
        except TypeError:
            raise ValueError(f"the <line> on line {line.sourceline} lacks `number` or `hits`") from None
        if hits:
            ran.append(number)
        else:
            missed.append(number)
        condition_coverage = line.get("condition-coverage")
        if condition_coverage is not None:
            branches[number] = _line_branches(condition_coverage, line.get("missing-branches"))
    return FileCoverage.of(ran, missed, branches)


@lru_cache(maxsize=4096)  # a large report repeats the same few values, and its lines can share the results
def _line_branches(condition_coverage: str, missing_branches: str | None) -> LineBranches:
    """Parse the two attributes. Only coverage.py writes `missing-branches`, with destinations such as `3,exit`."""
    counts = _BRANCH_COUNTS.search(condition_coverage)
    if counts is None:
        raise ValueError(f"`{condition_coverage}` is not a condition-coverage such as `50% (1/2)`")
    total = int(counts["total"])
    if missing_branches:
        return LineBranches(total, frozenset(f">{destination}" for destination in missing_branches.split(",")))
    return LineBranches.from_counts(int(counts["taken"]), total)

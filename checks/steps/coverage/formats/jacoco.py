"""Reads JaCoCo's XML report, which Kover writes too.

    <report><package name="org/shop">
      <sourcefile name="Cart.java">
        <line nr="2" mi="2" ci="1" mb="1" cb="3"/>

A line's counters are its missed and covered bytecode instructions (`mi`, `ci`) and branches (`mb`, `cb`).
"""

import posixpath
from pathlib import Path

from checks.core.coverage import FileCoverage, LineBranches, ParsedReport
from checks.steps.coverage.formats.xml_report import (
    Element,
    counter_attribute,
    iter_elements,
    opening_tags,
    required_attribute,
)

NAME = "JaCoCo XML"


def recognises(opening: str) -> bool:
    return opening_tags(opening)[:1] == ["report"]


def read(path: Path, encoding: str) -> ParsedReport:
    """Parse a report. Its files are named by their Java package, as in `org/shop/Cart.java`."""
    files = []
    for package in iter_elements(path, "package"):
        for source_file in package.iterfind("sourcefile"):
            name = posixpath.join(required_attribute(package, "name"), required_attribute(source_file, "name"))
            files.append((name, _file_coverage(source_file)))
    return ParsedReport(files=files)


def _file_coverage(source_file: Element) -> FileCoverage:
    ran = []
    missed = []
    branches = {}
    for line in source_file.iterfind("line"):
        number = int(required_attribute(line, "nr"))
        if line.get("ci") is None and line.get("mi") is None:  # gcovr writes JaCoCo reports like this
            raise ValueError(
                f"it does not say whether line {number} of {source_file.get('name')} ran, as it has neither `ci` nor "
                "`mi` there; have the tool write Cobertura XML or LCOV instead"
            )
        if counter_attribute(line, "ci"):
            ran.append(number)
        else:
            missed.append(number)
        covered_branches = counter_attribute(line, "cb")
        missed_branches = counter_attribute(line, "mb")
        if covered_branches or missed_branches:
            branches[number] = LineBranches.from_counts(covered_branches, covered_branches + missed_branches)
    return FileCoverage.of(ran, missed, branches)

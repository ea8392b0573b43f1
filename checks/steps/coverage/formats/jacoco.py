"""Reads JaCoCo's XML report, which Kover writes too."""

import posixpath
from pathlib import Path
from typing import Any

from checks.core.coverage import Branch, FileCoverage, RawReport
from checks.steps.coverage.formats.xml_report import attribute, count, elements, first_tags

NAME = "JaCoCo XML"


def recognises(opening: str) -> bool:
    return first_tags(opening)[:1] == ["report"]


def read(path: Path, encoding: str) -> RawReport:
    """Files are named by their Java package, as in `org/shop/Cart.java`."""
    files = []
    for package in elements(path, "package"):
        for source_file in package.iterfind("sourcefile"):
            name = posixpath.join(attribute(package, "name"), attribute(source_file, "name"))
            files.append((name, _file_coverage(source_file)))
    return RawReport(files=files)


def _file_coverage(source_file: Any) -> FileCoverage:
    ran, missed, branches = [], [], {}
    for line in source_file.iterfind("line"):
        number = int(attribute(line, "nr"))
        if line.get("ci") is None and line.get("mi") is None:  # gcovr's JaCoCo reports are like this
            raise ValueError(
                f"it does not say whether line {number} of {source_file.get('name')} ran, as it has neither `ci` nor "
                "`mi` there; have the tool write Cobertura XML or LCOV instead"
            )
        covered_instructions, covered_branches, missed_branches = (count(line, name) for name in ("ci", "cb", "mb"))
        if covered_instructions:
            ran.append(number)
        else:
            missed.append(number)
        if covered_branches or missed_branches:
            branches[number] = Branch.counted(covered_branches, covered_branches + missed_branches)
    return FileCoverage.of(ran, missed, branches)

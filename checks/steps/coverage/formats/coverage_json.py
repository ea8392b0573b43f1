"""Reads the output of `coverage json`.

{"files": {"shop/cart.py": {"executed_lines": [1, 2], "missing_lines": [3], "missing_branches": [[2, 3]]}}}
"""

import json
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

from checks.core.coverage import FileCoverage, LineBranches, ParsedReport, branch_name_for_destination

NAME = "coverage.py's JSON"


def recognises(opening: str) -> bool:
    return opening.startswith("{")


def read(path: Path, encoding: str) -> ParsedReport:
    try:
        # Each file's entry is converted as soon as it is parsed, which keeps a large report small in memory.
        report = json.loads(path.read_text(encoding), object_hook=_convert_if_file_entry)
        files = list(report["files"].items())
    except (KeyError, TypeError, AttributeError, RecursionError):
        raise ValueError("it has no `files` with `executed_lines` and `missing_lines`") from None
    for name, file in files:
        if not isinstance(file, FileCoverage):
            raise ValueError(f"the entry for {name} has no `executed_lines`")
    return ParsedReport(files=files)


def _convert_if_file_entry(json_object: dict[str, Any]) -> FileCoverage | dict[str, Any]:
    if "executed_lines" not in json_object:
        return json_object
    # Older versions of coverage.py list a line that ran as executed even if `# pragma: no cover` excludes it.
    ran = set(json_object["executed_lines"]).difference(json_object.get("excluded_lines", ()))
    return FileCoverage.of(ran, json_object["missing_lines"], _branches(json_object))


def _branches(file_entry: dict[str, Any]) -> dict[int, LineBranches]:
    totals = Counter(line for line, _ in file_entry.get("executed_branches", ()))
    missing = defaultdict(set)
    for line, destination in file_entry.get("missing_branches", ()):
        totals[line] += 1
        missing[line].add(branch_name_for_destination(destination))
    return {line: LineBranches(total, frozenset(missing[line])) for line, total in totals.items()}

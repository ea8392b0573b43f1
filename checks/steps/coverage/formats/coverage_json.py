"""Reads the output of `coverage json`."""

import json
from collections import Counter, defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from checks.core.coverage import Branch, FileCoverage, RawReport, branch_name_for_line

NAME = "coverage.py's JSON"


def recognises(opening: str) -> bool:
    return opening.startswith("{")


def read(path: Path, encoding: str) -> RawReport:
    try:
        # Each file is packed as soon as it is parsed, which keeps a large report small in memory.
        report = json.loads(
            path.read_text(encoding), object_hook=lambda v: from_entry(v) if "executed_lines" in v else v
        )
        files = list(report["files"].items())
    except (KeyError, TypeError, AttributeError, RecursionError):
        raise ValueError("it has no `files` with `executed_lines` and `missing_lines`") from None
    for name, file in files:
        if not isinstance(file, FileCoverage):
            raise ValueError(f"the entry for {name} has no `executed_lines`")
    return RawReport(files=files)


def from_entry(entry: Mapping[str, Any]) -> FileCoverage:
    missing = defaultdict(set)
    for line, to in entry.get("missing_branches", ()):
        missing[line].add(branch_name_for_line(to))
    totals = Counter(line for key in ("executed_branches", "missing_branches") for line, _ in entry.get(key, ()))
    return FileCoverage.of(
        set(entry["executed_lines"]).difference(entry.get("excluded_lines", ())),
        entry["missing_lines"],
        {line: Branch(total, frozenset(missing[line])) for line, total in totals.items()},
    )

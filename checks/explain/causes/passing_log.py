"""Finds the lines of a failed job's log that a passing run of the same job printed too. None of those is the cause."""

import re
from collections import Counter
from collections.abc import Sequence

from checks.explain.log_line import LogLine

# What differs from run to run: addresses, hashes, temporary names, times, versions and counts. A plain 0 is kept,
# because "0 failed" and "3 failed" are not the same line.
_VARYING = re.compile(r"0x[0-9a-f]+|\b[0-9a-f]{7,}\b|\btmp\w{6,}|\d+(?:[.:-]\d+)+|[1-9]\d*|\d{2,}")
_MAX_CHARACTERS_COMPARED = 1000


def familiar_lines(lines: Sequence[LogLine], passing: Sequence[LogLine]) -> set[int]:
    """Return indexes into `lines`. If a line now occurs more often than it did, its last occurrences count as new."""
    unmatched = Counter(_comparable(line) for line in passing if line.is_from_command)
    familiar = set()
    for index, line in enumerate(lines):
        text = _comparable(line)
        if line.is_from_command and unmatched[text] > 0:
            unmatched[text] -= 1
            familiar.add(index)
    return familiar


def _comparable(line: LogLine) -> str:
    return _VARYING.sub("#", " ".join(line.text[:_MAX_CHARACTERS_COMPARED].split()))

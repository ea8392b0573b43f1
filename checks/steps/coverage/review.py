"""Applies the coverage rules to the coverage section of a report."""

from collections.abc import Iterator, Sequence
from typing import Literal

from checks.core.coverage import format_line_ranges
from checks.core.observation import Observation
from checks.core.report import Coverage


def review_coverage(coverage: Coverage, ran_needed_tests: bool) -> Iterator[Observation]:
    """Yield observations about the threshold, the changed lines that lack coverage, and the unmeasured files."""
    patch = coverage.patch
    if coverage.threshold is not None and 100 * patch.hits < coverage.threshold * patch.lines:
        facts = {
            "percent": patch.shown,
            "threshold": f"{coverage.threshold:g}%",
            "hits": patch.hits,
            "lines": patch.lines,
        }
        # The tests that did not run might have covered the rest, so a low figure then proves nothing.
        case = "message" if ran_needed_tests else "unfinished"
        yield Observation("coverage-threshold", facts, case, may_block=ran_needed_tests)

    for file in coverage.files:
        if file.missed:
            yield _lines_without_coverage("missed", file.path, file.missed)
        if file.partial:
            yield _lines_without_coverage("partial", file.path, file.partial)

    for unmeasured in coverage.not_measured:
        facts = {"language": unmeasured.language, "count": unmeasured.lines}
        case = "omitted" if unmeasured.omitted else "message"
        yield Observation("coverage-unmeasured", facts, case, path=unmeasured.path)


def _lines_without_coverage(case: Literal["missed", "partial"], path: str, lines: Sequence[int]) -> Observation:
    facts = {"lines": format_line_ranges(lines), "count": len(lines)}
    return Observation("coverage-missed", facts, case, path=path, line=lines[0])

"""Intersects a change with a measurement: which changed statements ran."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from checks.core.coverage import FileCoverage, Measurement, format_line_ranges
from checks.core.observation import Observation
from checks.core.paths import parent_folders
from checks.core.report import Counts, Coverage, FilePatch, Totals
from checks.python.project import Project


def file_patch(path: str, changed: Mapping[int, int], file: FileCoverage) -> FilePatch | None:
    """`changed` maps each changed line of code to the first line of its statement. None where none is measurable."""
    ran, missed, partial = set(file.ran), set(file.missed), file.partial
    # Some tools count every line of a statement. Their own word on a line comes first.
    statement = {line: line if line in ran or line in missed else first for line, first in changed.items()}
    lines = set(statement.values())
    hit, partly, never = sorted(lines & ran - partial), sorted(lines & partial), sorted(lines & missed)
    if not (counts := Counts.of(len(hit), len(partly), len(never))).lines:
        return None
    return FilePatch(
        **dict(counts),
        path=path,
        hit=hit,
        partial=partly,
        missed=never,
        continued={
            line: first for line, first in statement.items() if line != first and (first in ran or first in missed)
        },
        project=Counts.of(len(ran) - len(partial), len(partial), len(missed)),
    )


def summed(parts: Sequence[Counts]) -> Counts:
    return Counts.of(sum(p.hits for p in parts), sum(p.partials for p in parts), sum(p.misses for p in parts))


def without_unused_scripts(measurement: Measurement, project: Project) -> Measurement:
    """Drop the folders that are not packages and in which nothing ran, such as `scripts/` or a build backend.

    coverage.py does not look for unexecuted files in such folders either, so the project's figure agrees with its own.
    """
    folders = {path: _outermost_folder(path, project.source_roots) for path in measurement}
    used = {folders[path] for path, file in measurement.items() if file.ran}
    return {
        path: measurement[path]
        for path, folder in folders.items()
        if folder is None or folder in used or f"{folder}/__init__.py" in project.files
    }


def _outermost_folder(path: str, source_roots: Sequence[str]) -> str | None:
    """Return the folder that holds a file directly below its source root, or None for a file in that root itself."""
    outermost = None
    for folder in parent_folders(path):
        if not folder or folder in source_roots:
            break
        outermost = folder
    return outermost


def totals(files: Iterable[FileCoverage]) -> Totals:
    count = ran = partials = misses = branches = 0
    for file in files:
        count += bool(file.ran or file.missed)
        ran += len(file.ran)
        misses += len(file.missed)
        partials += len(file.partial)
        branches += len(file.branches)
    return Totals(**dict(Counts.of(ran - partials, partials, misses)), files=count, branches=branches)


def review_coverage(coverage: Coverage, finished: bool) -> Iterator[Observation]:
    """Where some of the tests at risk did not run to their end, a low figure proves nothing and cannot block."""
    patch = coverage.patch
    if coverage.threshold is not None and 100 * patch.hits < coverage.threshold * patch.lines:
        facts = {
            "percent": patch.shown,
            "threshold": f"{coverage.threshold:g}%",
            "hits": patch.hits,
            "lines": patch.lines,
        }
        yield Observation("coverage-threshold", facts, "message" if finished else "unfinished", may_block=finished)
    for file in coverage.files:
        for case, lines in (("missed", file.missed), ("partial", file.partial)):
            if lines:
                yield Observation(
                    "coverage-missed",
                    {"lines": format_line_ranges(lines), "count": len(lines)},
                    case,
                    file.path,
                    lines[0],
                )
    for other in coverage.not_measured:
        facts = {"language": other.language, "count": other.lines}
        yield Observation("coverage-unmeasured", facts, "omitted" if other.omitted else "message", other.path)

"""Computes project coverage, which is the coverage of all of a commit's source files, and caches it for each commit."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Self

from pydantic import ValidationError

from checks.context import RunContext
from checks.core.coverage import CoverageByPath, FileCoverage, merge_by_path
from checks.core.paths import parent_folders
from checks.core.report import Counts, JsonModel, Totals
from checks.python.project import Project
from checks.steps.coverage.measurements import NO_FLAG, Measurements


class ProjectCoverage(JsonModel):
    """The coverage totals of one commit, for all flags together and for each flag."""

    commit: str
    project: Totals
    flags: dict[str, Totals]

    @classmethod
    def of_head(cls, context: RunContext, measurements: Measurements) -> Self:
        """Return the totals of the change that is being checked."""
        if measurements.is_external:
            return cls._of_files(context.change.head, measurements.by_flag, measurements.merged)
        return cls.of_test_run(context.change.head, measurements.by_flag, context.project)

    @classmethod
    def of_test_run(cls, commit: str, by_flag: Mapping[str, CoverageByPath], project: Project) -> Self:
        """Return the totals of a `checks run`, which measures every Python file whether or not it ran."""
        merged = merge_by_path(*(files.items() for files in by_flag.values()))
        return cls._of_files(commit, by_flag, _without_unused_script_folders(merged, project))

    @classmethod
    def _of_files(cls, commit: str, by_flag: Mapping[str, CoverageByPath], counted_files: CoverageByPath) -> Self:
        flag_totals = {}
        for flag, files in by_flag.items():
            if flag != NO_FLAG:
                flag_totals[flag] = sum_files(file for path, file in files.items() if path in counted_files)
        return cls(commit=commit, project=sum_files(counted_files.values()), flags=flag_totals)


def sum_files(files: Iterable[FileCoverage]) -> Totals:
    """Add up the coverage of several files. A file that has no statements is not counted as a file."""
    file_count = 0
    lines_that_ran = 0
    partials = 0
    misses = 0
    lines_with_branches = 0
    for file in files:
        if file.ran or file.missed:
            file_count += 1
        lines_that_ran += len(file.ran)
        partials += len(file.partial)
        misses += len(file.missed)
        lines_with_branches += len(file.branches)
    counts = Counts.of(hits=lines_that_ran - partials, partials=partials, misses=misses)
    return Totals(**dict(counts), files=file_count, branches=lines_with_branches)


def save_head_coverage(context: RunContext, measurements: Measurements) -> None:
    """Cache this commit's project coverage, so that a later change that is based on it can be compared with it."""
    if measurements.by_flag and not measurements.is_patch_only and not context.change.dirty:
        head = ProjectCoverage.of_head(context, measurements)
        context.cache.write(_cache_file(head.commit, measurements), head.model_dump_json())


def read_base_coverage(context: RunContext, measurements: Measurements) -> ProjectCoverage | None:
    """Return the merge base's project coverage, if an earlier run of the same command cached it."""
    try:
        return ProjectCoverage.model_validate(context.cache.read(_cache_file(context.change.merge_base, measurements)))
    except ValidationError:
        return None


def _cache_file(commit: str | None, measurements: Measurements) -> str:
    # Other tools may count other files, so their totals are never compared with those of our own test run.
    origin = "reports" if measurements.is_external else "tests"
    return f"coverage/{commit}-{origin}.json"


def _without_unused_script_folders(files: CoverageByPath, project: Project) -> CoverageByPath:
    """Drop the folders that are not packages and in which nothing ran, such as `scripts/` or a build backend.

    coverage.py does not look for unexecuted files in such folders either, so our total agrees with coverage.py's.
    """
    folder_by_path = {path: _top_level_folder(path, project.source_roots) for path in files}
    used_folders = {folder_by_path[path] for path, file in files.items() if file.ran}
    kept = {}
    for path, folder in folder_by_path.items():
        if folder is None or folder in used_folders or f"{folder}/__init__.py" in project.files:
            kept[path] = files[path]
    return kept


def _top_level_folder(path: str, source_roots: Sequence[str]) -> str | None:
    """Return the file's outermost folder below its source root, or None for a file that lies directly in that root."""
    outermost = None
    for folder in parent_folders(path):
        if not folder or folder in source_roots:
            break
        outermost = folder
    return outermost

"""Computes patch coverage, which is the coverage of the statements that the change adds or edits.

A changed statement is a *hit* if it ran and took all its branches, a *partial* if it ran but left a branch untaken, and
a *miss* if it never ran.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from checks.context import RunContext
from checks.core.change import ChangedFile
from checks.core.coverage import CoverageByPath, FileCoverage
from checks.core.languages import PYTHON, is_test_by_convention, language_of, may_hold_only_declarations, suffix_of
from checks.core.report import Counts, FilePatch, Unmeasured
from checks.python.project import Project
from checks.steps.coverage.measurements import NO_FLAG, Measurements

# Matches the start of a line that holds no statement, in a language that we cannot parse.
_LINE_WITHOUT_CODE = re.compile(
    r"""\s* (?:
        // | /\* | \#            # a comment, or a preprocessor line such as `#include`
        | \* (?:\s|/|$)          # the middle or the end of a block comment: ` * text` or ` */`
        | [\s{}()\[\];,]* $      # nothing but punctuation, such as `});`
    )""",
    re.VERBOSE,
)


@dataclass
class PatchCoverage:
    files: list[FilePatch] = field(default_factory=list)
    """The changed files that have measured statements, for all flags together."""
    files_by_flag: dict[str, list[FilePatch]] = field(default_factory=dict)
    unmeasured_files: list[Unmeasured] = field(default_factory=list)
    stale_paths: list[str] = field(default_factory=list)
    """The changed files whose coverage was evidently measured on another version of the file."""


def compute_patch_coverage(context: RunContext, measurements: Measurements) -> PatchCoverage:
    patch = PatchCoverage(files_by_flag={flag: [] for flag in measurements.by_flag if flag != NO_FLAG})
    changed_files = {file.path: file for file in context.change.files if file.status != "deleted" and file.added_lines}
    for path in context.own_files(_possible_source_files(changed_files, measurements.merged)):
        _add_file(patch, changed_files[path], context.project, measurements)
    return patch


def file_patch(path: str, changed_lines: Mapping[int, int], file: FileCoverage) -> FilePatch | None:
    """Return the coverage of one file's changed statements, or None if `file` measures none of them.

    `changed_lines` maps each changed line of code to the first line of its statement.
    """
    ran = set(file.ran)
    missed = set(file.missed)
    partial = file.partial
    measured_lines = ran | missed

    changed_statements = set()
    continuation_lines = {}
    for line, first_line in changed_lines.items():
        # Some tools measure every line of a statement. A line that was measured itself does not count as its first.
        if line in measured_lines:
            changed_statements.add(line)
        elif first_line in measured_lines:
            changed_statements.add(first_line)
            continuation_lines[line] = first_line
    if not changed_statements:
        return None

    hits = sorted(changed_statements & (ran - partial))
    partials = sorted(changed_statements & partial)
    misses = sorted(changed_statements & missed)
    return FilePatch(
        **dict(Counts.of(len(hits), len(partials), len(misses))),
        path=path,
        hit=hits,
        partial=partials,
        missed=misses,
        continued=continuation_lines,
        project=Counts.of(len(ran) - len(partial), len(partial), len(missed)),
    )


def sum_counts(parts: Sequence[Counts]) -> Counts:
    return Counts.of(
        hits=sum(part.hits for part in parts),
        partials=sum(part.partials for part in parts),
        misses=sum(part.misses for part in parts),
    )


def _add_file(patch: PatchCoverage, changed_file: ChangedFile, project: Project, measurements: Measurements) -> None:
    path = changed_file.path
    language = language_of(path) or suffix_of(path)
    first_lines = project.statement_first_lines(path) if language == PYTHON else None
    changed_lines = _changed_lines_of_code(changed_file, first_lines)
    if not changed_lines:
        return
    if path in measurements.omitted_paths:
        patch.unmeasured_files.append(Unmeasured(path=path, language=language, lines=len(changed_lines), omitted=True))
        return

    if path in measurements.merged:
        file = measurements.merged[path]
        if measurements.is_external and _is_from_another_version(file, project.source(path), first_lines):
            patch.stale_paths.append(path)
    elif language in measurements.languages and not may_hold_only_declarations(path, project.source(path)):
        # The file's language was measured and the file has code that can run, so it is absent because it never ran.
        file = measurements.unreported_files.get(path) or FileCoverage.of(ran=(), missed=changed_lines.values())
    else:
        patch.unmeasured_files.append(Unmeasured(path=path, language=language, lines=len(changed_lines)))
        return

    if merged_patch := file_patch(path, changed_lines, file):
        if measurements.is_patch_only:
            merged_patch = merged_patch.model_copy(update={"project": None})
        patch.files.append(merged_patch)
    for flag, flag_patches in patch.files_by_flag.items():
        flag_file = measurements.by_flag[flag].get(path)
        if flag_file is None:
            continue
        if flag_patch := file_patch(path, changed_lines, flag_file):
            flag_patches.append(flag_patch)


def _possible_source_files(paths: Iterable[str], measured_files: CoverageByPath) -> list[str]:
    """Return the `paths` that were measured, whatever their suffix, and those that look like source code."""
    measured_suffixes = {suffix_of(path) for path in measured_files} - {""}
    source_files = []
    for path in paths:
        looks_like_code = language_of(path) is not None or suffix_of(path) in measured_suffixes
        # For Python, pytest's settings decide what is a test, and `RunContext.own_files` applies them.
        looks_like_test = language_of(path) != PYTHON and is_test_by_convention(path)
        if path in measured_files or (looks_like_code and not looks_like_test):
            source_files.append(path)
    return source_files


def _changed_lines_of_code(file: ChangedFile, first_lines: Mapping[int, int] | None) -> dict[int, int]:
    """Map each changed line of code to the first line of its statement.

    `first_lines` is that mapping for all of a Python file. In other languages, each line counts as one statement.
    """
    if first_lines is None:
        return {line: line for line, text in file.added_lines.items() if not _LINE_WITHOUT_CODE.match(text)}
    return {line: first_lines[line] for line in file.added_lines if line in first_lines}


def _is_from_another_version(file: FileCoverage, source: str, first_lines: Mapping[int, int] | None) -> bool:
    """Return whether the coverage counts a line on which `source` has no code."""
    measured_lines = {*file.ran, *file.missed} - {0, 1}  # some tools mark the start of a file even if it is empty
    if first_lines is not None:
        return not measured_lines <= first_lines.keys()
    last_line = source.count("\n") + 1
    return any(line > last_line for line in measured_lines)

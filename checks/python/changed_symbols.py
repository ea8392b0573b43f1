"""Builds a report's `scope`: the line counts, the changed functions and classes, and the diff of each file."""

from collections.abc import Callable, Iterator, Sequence
from typing import Literal

from checks.core.change import Change, ChangedFile
from checks.core.languages import PYTHON, language_of
from checks.core.report import FileScope, Symbol
from checks.python.project import Project
from checks.python.statements import definitions_by_line, is_blank_or_comment
from checks.standalone.paddock_checks_statements import Definition, extract_definitions

# Nobody reads further than this, and a report has to stay small enough to open and to upload.
MAX_DIFF_LINES = 20_000
MAX_FILE_DIFF_LINES = 3_000
MAX_FILE_DIFF_CHARACTERS = 300_000
MAX_FILES_WITH_SYMBOLS = 200


def read_scope(change: Change, project: Project, old_source: Callable[[ChangedFile], str]) -> list[FileScope]:
    """Return one entry for each of the change's files, in the same order."""
    python_files = [file for file in change.files if language_of(file.path) == PYTHON and file.hunks]
    symbols = {}
    for file in python_files[:MAX_FILES_WITH_SYMBOLS]:
        symbols[file.path] = _changed_symbols(file, project, old_source(file))

    paths_with_diff = _paths_whose_diff_is_shown(change.files)
    return [
        FileScope(
            path=file.path,
            added=len(file.added_lines),
            removed=len(file.removed_lines),
            symbols=symbols.get(file.path, []),
            hunks=list(file.hunks) if file.path in paths_with_diff else None,
        )
        for file in change.files
    ]


def _paths_whose_diff_is_shown(files: Sequence[ChangedFile]) -> set[str]:
    """Return the files whose diffs fit within the limits. Source code gets the available lines first."""
    code_files = [file for file in files if language_of(file.path)]
    # An untracked file that is not source code may be a stray file of secrets, so its diff is never shown.
    other_files = [file for file in files if not language_of(file.path) and not file.untracked]
    shown = set()
    lines_left = MAX_DIFF_LINES
    for file in code_files + other_files:
        lines: list[str] = []
        for hunk in file.hunks:
            lines += hunk.lines
        if len(lines) <= min(lines_left, MAX_FILE_DIFF_LINES) and sum(map(len, lines)) <= MAX_FILE_DIFF_CHARACTERS:
            shown.add(file.path)
            lines_left -= len(lines)
    return shown


def _changed_symbols(file: ChangedFile, project: Project, old_source: str) -> list[Symbol]:
    """Return the functions and classes in which code changed, or none if either version cannot be parsed."""
    new_source = "" if file.status == "deleted" else project.source(file.path)
    old, new = project.parser.extract_all(extract_definitions, [old_source, new_source])
    if old is None or new is None:
        return []
    old_names = {definition.name for definition in old}
    new_names = {definition.name for definition in new}
    added_or_deleted = old_names ^ new_names

    touched = [*_touched(new, new_source, list(file.added_lines)), *_touched(old, old_source, file.removed_lines)]
    kinds = {definition.name: definition.kind for definition in touched}
    symbols = []
    for name, kind in kinds.items():
        enclosing_class = name.rpartition(".")[0]
        if enclosing_class in added_or_deleted:  # the class is listed in place of its methods
            continue
        status: Literal["added", "deleted", "modified"] = "modified"
        if name in added_or_deleted:
            status = "added" if name in new_names else "deleted"
        symbols.append(Symbol(name=name, kind=kind, status=status))
    return symbols


def _touched(definitions: list[Definition], source: str, changed_lines: Sequence[int]) -> Iterator[Definition]:
    """Yield the definition around each changed line of code.

    Comments are told by their first character, because tokenizing every changed file would slow `checks lint` down.
    """
    enclosing = definitions_by_line(definitions)
    source_lines = source.split("\n")
    for line in changed_lines:
        if line in enclosing and not is_blank_or_comment(source_lines[line - 1]):
            yield enclosing[line]

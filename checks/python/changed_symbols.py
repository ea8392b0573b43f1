"""What a change touches: lines, functions and classes, file by file."""

from collections.abc import Callable

from checks.core.change import Change, ChangedFile
from checks.core.languages import PYTHON, language_of
from checks.core.report import FileScope, Symbol
from checks.python.statements import owners

# Nobody reads further than this, and a report has to stay small enough to open and to upload.
MAX_DIFF_LINES = 20_000
MAX_FILE_DIFF_LINES = 3_000
MAX_FILE_DIFF_CHARACTERS = 300_000
MAX_FILES_WITH_SYMBOLS = 200


def read_scope(change: Change, old: Callable[[ChangedFile], str], new: Callable[[str], str]) -> list[FileScope]:
    python = [file for file in change.files if language_of(file.path) == PYTHON and file.hunks][:MAX_FILES_WITH_SYMBOLS]
    symbols = {
        file.path: _symbols(file, old(file), "" if file.status == "deleted" else new(file.path)) for file in python
    }
    room, scope = MAX_DIFF_LINES, {}
    for file in sorted(change.files, key=lambda file: language_of(file.path) is None):  # code gets the room first
        lines = [line for hunk in file.hunks for line in hunk.lines]
        private = file.untracked and language_of(file.path) is None  # it may be a stray file of secrets
        fits = len(lines) <= min(room, MAX_FILE_DIFF_LINES) and sum(map(len, lines)) <= MAX_FILE_DIFF_CHARACTERS
        shown = fits and not private
        room -= len(lines) * shown
        scope[file.path] = FileScope(
            path=file.path,
            added=len(file.added_lines),
            removed=len(file.removed_lines),
            symbols=symbols.get(file.path, []),
            hunks=list(file.hunks) if shown else None,
        )
    return [scope[file.path] for file in change.files]


def _symbols(file: ChangedFile, old_source: str, new_source: str) -> list[Symbol]:
    old, new = owners(old_source), owners(new_source)
    before, after = {owner.name for owner in old.values()}, {owner.name for owner in new.values()}
    touched = [new[line] for line in file.added_lines if line in new] + [
        old[line] for line in file.removed_lines if line in old
    ]
    whole = before ^ after  # a class that came or went stands for its methods
    return [
        Symbol(
            name=name, kind=kind, status="modified" if name not in whole else "added" if name in after else "deleted"
        )
        for name, kind in {owner.name: owner.kind for owner in touched}.items()
        if name.rpartition(".")[0] not in whole
    ]

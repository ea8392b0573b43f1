"""Finds the added lines of a change that were only moved, as `git diff --color-moved` does."""

from collections.abc import Iterable, Iterator, Mapping

from checks.core.change import ChangedFile

MIN_MOVED_LINES = 3  # a shorter run of equal lines is as likely to be chance


def moved_lines(files: Iterable[ChangedFile]) -> set[tuple[str, int]]:
    """Return the path and the number of each added line in a run that the change also removes, from any file.

    Indentation and blank lines are ignored. One removed run may have been moved to several places.
    """
    files = list(files)
    removed_runs = {texts for file in files for _, texts in _runs(_removed_text(file))}
    moved: set[tuple[str, int]] = set()
    for file in files:
        for numbers, texts in _runs(file.added_lines):
            if texts in removed_runs:
                moved.update((file.path, number) for number in numbers)
    return moved


def _removed_text(file: ChangedFile) -> dict[int, str]:
    return {old: line[1:] for hunk in file.hunks for old, new, line in hunk.numbered_lines() if old and new is None}


def _runs(lines: Mapping[int, str]) -> Iterator[tuple[list[int], tuple[str, ...]]]:
    """Yield the numbers and the texts of every `MIN_MOVED_LINES` lines that have only blank lines between them."""
    numbers: list[int] = []
    for number, text in lines.items():
        if number - 1 not in lines:
            numbers = []
        if text.strip():
            numbers = [*numbers, number][-MIN_MOVED_LINES:]
            if len(numbers) == MIN_MOVED_LINES:
                yield numbers, tuple(lines[each].strip() for each in numbers)

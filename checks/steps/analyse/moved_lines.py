"""Finds the added lines of a change that were only moved, as `git diff --color-moved` does."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from checks.core.change import ChangedFile

MIN_MOVED_LINES = 3  # fewer lines than this are often equal by coincidence


@dataclass(frozen=True)
class _Block:
    """`MIN_MOVED_LINES` lines that follow each other, not counting blank lines."""

    line_numbers: list[int]
    stripped_lines: tuple[str, ...]


def moved_lines(files: Iterable[ChangedFile]) -> set[tuple[str, int]]:
    """Return the path and number of each added line that is in a block which the change also removes, from any file.

    Indentation and blank lines are ignored. One removed block may have been moved to several places.
    """
    files = list(files)
    removed_blocks: set[tuple[str, ...]] = set()
    for file in files:
        removed_blocks.update(block.stripped_lines for block in _blocks(_removed_lines(file)))

    moved: set[tuple[str, int]] = set()
    for file in files:
        for block in _blocks(file.added_lines):
            if block.stripped_lines in removed_blocks:
                moved.update((file.path, number) for number in block.line_numbers)
    return moved


def _removed_lines(file: ChangedFile) -> dict[int, str]:
    """Return the text of each removed line, by its number in the old file."""
    removed = {}
    for hunk in file.hunks:
        for old_number, new_number, diff_line in hunk.numbered_lines():
            if old_number and new_number is None:
                removed[old_number] = diff_line.removeprefix("-")
    return removed


def _blocks(lines: Mapping[int, str]) -> Iterator[_Block]:
    """Yield every block in `lines`, including those that overlap."""
    window: list[int] = []
    for number, text in lines.items():
        if number - 1 not in lines:
            window = []
        if not text.strip():
            continue
        window = [*window, number][-MIN_MOVED_LINES:]
        if len(window) == MIN_MOVED_LINES:
            yield _Block(window, tuple(lines[line].strip() for line in window))

"""Finds conflict markers and private keys among the lines that a change adds."""

import re

from checks.core.change import ChangedFile

# git's opening and closing markers have a label after them. The `=======` between them also underlines headings.
_CONFLICT_MARKER = re.compile(r"(?:<{7}|>{7}) \S")
_KEY_HEADER = re.compile(r"-{4,5} ?BEGIN [A-Z0-9 ]*PRIVATE KEY[A-Z ]*-{4,5}|PuTTY-User-Key-File-\d")
# Code that only handles keys has the header too, so the key's content must follow.
_KEY_CONTENT = re.compile(r"(?<![A-Za-z0-9+/])[A-Za-z0-9+/]{60,}")
_MIN_DISTINCT_CHARACTERS = 16
_MAX_LINES_BEFORE_CONTENT = 5  # an encrypted key has a few lines of parameters first


def first_conflict_marker(file: ChangedFile) -> int | None:
    return next((number for number, text in file.added_lines.items() if _CONFLICT_MARKER.match(text)), None)


def first_private_key(file: ChangedFile) -> int | None:
    """Return the line of the first key's header. That line may be old, if the change replaces only the content."""
    lines = [line for hunk in file.hunks for line in hunk.numbered_lines() if line.new_number is not None]
    for index, line in enumerate(lines):
        if not _KEY_HEADER.search(line.text):
            continue
        nearby = lines[index : index + 1 + _MAX_LINES_BEFORE_CONTENT]
        if any(other.old_number is None and _has_key_content(other.text[1:]) for other in nearby):
            return line.new_number
    return None


def _has_key_content(text: str) -> bool:
    """A placeholder such as a row of X's has too few different characters to be a key."""
    return any(len(set(match)) > _MIN_DISTINCT_CHARACTERS for match in _KEY_CONTENT.findall(text))

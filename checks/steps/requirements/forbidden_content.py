"""Finds conflict markers and private keys among the lines that a change adds."""

import base64
import json
import re
from collections.abc import Sequence
from typing import NamedTuple

from checks.context import RunContext
from checks.core.change import ChangedFile

_MAX_UNDIFFED_FILE_BYTES = 4 * 1024**2

# git's markers have a label after them, except for the `=======` in the middle, which also underlines headings.
_CONFLICT_MARKER = re.compile(r"(?P<marker><{7,}|>{7,}|\|{7}) (?P<label>\S+)")
_DEFAULT_MARKER_SIZE = 7
# Prompts ask language models for edits in a format that borrows git's markers.
_LABEL_OF_EDIT_FORMAT = re.compile(r"(?:SEARCH|REPLACE|ORIGINAL|UPDATED)(?![\w/-])")

_KEY_HEADER = re.compile(r"-{4,5} ?BEGIN [A-Z0-9 ]*PRIVATE KEY[A-Z ]*-{4,5}|PuTTY-User-Key-File-\d")
_KEY_FOOTER = re.compile(r"-{4,5} ?END ")
# Code that only handles keys has the header too, so the key's content must follow. A URL's path follows a dot.
_KEY_CONTENT = re.compile(r"(?<![A-Za-z0-9+/.])[A-Za-z0-9+/]{60,}")
# Kubernetes and CI variables hold a whole PEM file in base64, in which `-----BEGIN` reads like this.
_ENCODED_PEM = re.compile(r"LS0tLS1CRUdJT[A-Za-z0-9+/]{3}(?:[A-Za-z0-9+/]{4})+")
_MIN_DISTINCT_CHARACTERS = 16
_MAX_LINES_BEFORE_CONTENT = 5  # an encrypted key has a few lines of parameters first


class Line(NamedTuple):
    number: int
    text: str
    is_added: bool


def lines_to_search(file: ChangedFile, context: RunContext) -> list[Line]:
    """Return the added lines of a file, with at least the lines around them."""
    lines = []
    for hunk in file.hunks:
        for line in hunk.numbered_lines():
            if line.new_number is not None:
                lines.append(Line(line.new_number, line.text[1:], is_added=line.old_number is None))
    if file.hunks or file.status not in ("added", "modified"):
        return lines

    # git shows no lines for UTF-16, or for a file with an attribute such as `*.lock -diff`.
    path = context.project.top / file.path
    if path.is_symlink() or not path.is_file() or path.stat().st_size > _MAX_UNDIFFED_FILE_BYTES:
        return []
    new_lines = _lines_of_text_file(path.read_bytes())
    old_lines = set()
    if new_lines and file.old_blob:
        old_lines.update(_lines_of_text_file(context.repository.read_blobs([file.old_blob])[0]))
    return [Line(number, text, text not in old_lines) for number, text in enumerate(new_lines, 1)]


def _lines_of_text_file(content: bytes) -> list[str]:
    text = content.decode(json.detect_encoding(content), errors="replace")
    return [] if "\0" in text else text.split("\n")


def first_conflict_marker(lines: Sequence[Line]) -> int | None:
    """The attribute `conflict-marker-size` makes markers longer. Those count only as a pair, as they may be arrows."""
    markers: dict[int, str] = {}
    for line in lines:
        match = _CONFLICT_MARKER.match(line.text) if line.is_added else None
        if match and not _LABEL_OF_EDIT_FORMAT.match(match["label"]):
            markers[line.number] = match["marker"]
    kinds = set(markers.values())
    for number, marker in markers.items():
        size = len(marker)
        if size == _DEFAULT_MARKER_SIZE or kinds.issuperset({"<" * size, ">" * size}):
            return number
    return None


def first_private_key(lines: Sequence[Line]) -> int | None:
    """Return the line of the first key's header. That line may be old, if the change replaces only the content."""
    for index, line in enumerate(lines):
        if line.is_added and any(map(_is_encoded_key, _ENCODED_PEM.findall(line.text))):
            return line.number
        header = _KEY_HEADER.search(line.text)
        if header is None:
            continue
        rest_of_line = line._replace(text=line.text[header.end() :])
        if _starts_with_new_key_content([rest_of_line, *lines[index + 1 : index + 1 + _MAX_LINES_BEFORE_CONTENT]]):
            return line.number
    return None


def _is_encoded_key(encoded: str) -> bool:
    return first_private_key([Line(1, base64.b64decode(encoded).decode("latin-1"), is_added=True)]) is not None


def _starts_with_new_key_content(lines: Sequence[Line]) -> bool:
    for line in lines:
        before_footer, *after_footer = _KEY_FOOTER.split(line.text, maxsplit=1)
        if line.is_added and _has_key_content(before_footer):
            return True
        if after_footer:  # what follows may be a certificate
            break
    return False


def _has_key_content(text: str) -> bool:
    """A placeholder such as a row of X's has too few different characters to be a key."""
    return any(len(set(match)) > _MIN_DISTINCT_CHARACTERS for match in _KEY_CONTENT.findall(text))

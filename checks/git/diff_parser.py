r"""Parses the output of `git diff --raw -z --patch`.

The output starts with one *raw record* for each file, and the patches follow in the same order. File names are taken
from the records, because the patches quote unusual names. With NUL shown as `\0`, an edit and a rename look like this:

    :100644 100644 OLD_BLOB NEW_BLOB M\0cart.py\0:100644 100644 OLD_BLOB NEW_BLOB R95\0old.py\0new.py\0\0diff --git ...
"""

import os
import re
from dataclasses import dataclass

from checks.core.change import ChangedFile, FileStatus, Hunk

# Matches one of the raw records above. `R95` is a rename with 95 % similarity.
_RAW_RECORD = re.compile(
    rb":(?P<old_mode>\d+) (?P<new_mode>\d+) (?P<old_blob>\w+) \w+ "
    rb"(?:R\d+\0(?P<old_path>[^\0]+)|(?P<status>[A-Z]))\0(?P<path>[^\0]+)\0"
)
_HUNK_HEADER = re.compile(r"-(?P<old_start>\d+)\S* \+(?P<new_start>\d+)")  # `-1,2 +1,3`, which follows `@@ `
_REGULAR_FILE_MODES = b"100"  # the start of `100644` and `100755`; symbolic links and submodules have other modes


@dataclass(frozen=True)
class FileDiff:
    file: ChangedFile
    is_binary: bool
    """True if git took the file for binary, and so printed none of its lines."""


def parse_diff(output: bytes) -> list[FileDiff]:
    records = []
    position = 0
    while record := _RAW_RECORD.match(output, position):
        records.append(record)
        position = record.end()
    patches = _split_patches(output[position:].removeprefix(b"\0").decode(errors="replace"))
    return [_file_diff(record, patch) for record, patch in zip(records, patches, strict=True)]


def _split_patches(text: str) -> list[str]:
    """Return one patch for each file, in order."""
    patches: list[str] = []
    previous_header = None
    for patch in ("\n" + text).split("\ndiff --git ")[1:]:
        header = patch.partition("\n")[0]
        if header == previous_header:
            # A file that changes its type, such as into a symbolic link, is shown as deleted and then as added.
            patches.pop()
        patches.append(patch)
        previous_header = header
    return patches


def _file_diff(record: re.Match[bytes], patch: str) -> FileDiff:
    status = _status(record)
    was_regular_file = record["old_mode"].startswith(_REGULAR_FILE_MODES)
    is_regular_file = record["new_mode"].startswith(_REGULAR_FILE_MODES)
    has_lines = was_regular_file if status == "deleted" else is_regular_file
    file = ChangedFile(
        path=os.fsdecode(record["path"]),
        status=status,
        old_path=os.fsdecode(record["old_path"]) if status == "renamed" else None,
        hunks=_parse_hunks(patch) if has_lines else (),
        old_blob=record["old_blob"].decode() if was_regular_file else None,
    )
    return FileDiff(file, is_binary="\nBinary files " in patch)


def _status(record: re.Match[bytes]) -> FileStatus:
    if record["old_path"]:
        return "renamed"
    if record["status"] == b"A":
        return "added"
    if record["status"] == b"D":
        return "deleted"
    return "modified"


def _parse_hunks(patch: str) -> tuple[Hunk, ...]:
    hunks = []
    # A line of content always starts with a space, `+` or `-`, so it cannot be mistaken for a hunk's header.
    for text in patch.split("\n@@ ")[1:]:
        header, *body = text.split("\n")
        starts = _HUNK_HEADER.match(header)
        if starts is None:
            raise ValueError(f"git printed the hunk header `@@ {header}`, which has no line numbers.")
        # The line `\ No newline at end of file` is git's remark, and not content.
        lines = tuple(line.rstrip("\r") for line in body if line and not line.startswith("\\"))
        hunks.append(Hunk(int(starts["old_start"]), int(starts["new_start"]), lines))
    return tuple(hunks)

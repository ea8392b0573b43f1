"""Works out what a terminal would show for a line that contains escape sequences and carriage returns."""

import re

_ESCAPE_SEQUENCE = re.compile(
    r"\x1b(?:"
    r"\[8mha:[^\x1b]*"  # a note that Jenkins hides in concealed text
    r"|\[[0-?]*[ -/]*[@-~]"  # a colour or a cursor movement, such as ESC [1;31m
    r"|[\]_P^][^\x07\x1b]*(?:\x07|\x1b\\)?"  # a string for the terminal, such as a hyperlink or a window title
    r"|[ -/]*[0-~]"  # any other sequence, such as ESC (B
    r")"
)
# A colour sequence that selects red text or a red background, such as ESC [1;31m.
_RED = re.compile(r"\x1b\[(?:\d\d?;)*(?:31|91|41)(?:;\d\d?)*m")
# A carriage return, or the sequence that moves the cursor to the first column.
_BACK_TO_FIRST_COLUMN = re.compile(r"\r|\x1b\[[01]?G")
_CHARACTER_AND_BACKSPACE = re.compile(r"[^\x08]\x08")
# Control characters other than tab and line feed, and the byte-order mark.
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ufeff]")
_ERROR_LABEL = re.compile(r"(?:[Ee]rror|ERROR|[Ff]atal|FATAL): ")


def has_red_text(line: str) -> bool:
    return "\x1b" in line and _RED.search(line) is not None


def visible_text(line: str) -> str:
    """Return the text that a terminal would be left showing for `line`."""
    if line.isprintable():
        return line.rstrip()
    text = _last_redraw(line)
    if "\x08" in text:
        text = _CHARACTER_AND_BACKSPACE.sub("", text)
    return _CONTROL_CHARACTER.sub("", text).rstrip()


def _last_redraw(line: str) -> str:
    """Return the last version of a line that a progress bar redraws, without escape sequences.

    If the progress bar wrote over an error message, that message is kept in front of the last version.
    """
    versions = []
    for part in _BACK_TO_FIRST_COLUMN.split(line):
        version = _ESCAPE_SEQUENCE.sub("", part).rstrip()
        if version:
            versions.append(version)
    if not versions:
        return ""
    last = versions.pop()
    for overwritten in versions:
        if _ERROR_LABEL.search(overwritten):
            return f"{overwritten} {last}"
    return last

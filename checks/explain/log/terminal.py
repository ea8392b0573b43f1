"""What a terminal would leave on a line."""

import re

_ESCAPE = re.compile(
    r"\x1b(?:\[8mha:[^\x1b]*"  # Jenkins hides its notes in concealed text
    r"|\[[0-?]*[ -/]*[@-~]|[\]_P^][^\x07\x1b]*(?:\x07|\x1b\\)?|[ -/]*[0-~])"
)
_RED = re.compile(r"\x1b\[(?:\d\d?;)*(?:31|91|41)(?:;\d\d?)*m")
_RESTART = re.compile(r"\r|\x1b\[[01]?G")
_RUBBED_OUT = re.compile(r"[^\x08]\x08")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ufeff]")
_WORTH_KEEPING = re.compile(r"(?:[Ee]rror|ERROR|[Ff]atal|FATAL): ")


def is_red(line: str) -> bool:
    return "\x1b" in line and bool(_RED.search(line))


def visible(line: str) -> str:
    """A progress bar leaves its last state. An error that one wrote over is kept in front of it."""
    if line.isprintable():
        return line.rstrip()
    states = [state for part in _RESTART.split(line) if (state := _ESCAPE.sub("", part).rstrip())]
    line = " ".join([*filter(_WORTH_KEEPING.search, states[:-1])][:1] + states[-1:])
    return _CONTROL.sub("", _RUBBED_OUT.sub("", line) if "\x08" in line else line).rstrip()

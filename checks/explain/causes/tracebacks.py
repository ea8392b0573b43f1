"""Finds the traceback that an error belongs to, and the `file:line` at which the error happened."""

import re

from checks.explain.causes.weighted_log import ARROW_LOCATION, WeightedLog

TRACEBACK_START = "Traceback (most recent call last):"

_MAX_TRACEBACK_LINES = 400
_MAX_LINES_FROM_FRAME_TO_ERROR = 4  # the source line and its `^^^` marker stand between them
_MAX_FATAL_ERROR_LINES = 12
_MAX_LINES_FROM_FILE_TO_LINT_ERROR = 50

# '  File "a.py", line 3', which may follow pytest's "E" or torchrun's "[rank0]:".
_PYTHON_FRAME = re.compile(r'(?:E|\[rank\d+\]:)?\s+File "(?P<path>.+)", line (?P<line>\d+)')
# The path of a file that is not the project's, such as "/usr/lib/python3/os.py" or "<frozen importlib>".
_LIBRARY_PATH = re.compile(r"(?i)[/\\]lib[/\\](?:python|site-packages)|^<")
# "  7:3  error  'y' is unused"
_ESLINT_FINDING = re.compile(r"\s+(?P<line>\d+):\d+ ")


def find_traceback_start(log: WeightedLog, index: int) -> int | None:
    """Return the index of the first line of the Python traceback that ends at `index`, if one does."""
    for earlier in reversed(range(max(0, index - _MAX_TRACEBACK_LINES), index)):
        text = log.texts[earlier]
        if text.endswith(TRACEBACK_START):
            return earlier
        if not text.startswith((" ", "[rank")):
            break
    return None


def find_location(log: WeightedLog, index: int) -> str | None:
    """Return the `file:line` of the error at `index`, for tools that do not print it on the same line."""
    return (
        _location_on_next_line(log, index)
        or _location_of_python_exception(log, index)
        or _location_of_python_crash(log, index)
        or _location_of_eslint_finding(log, index)
    )


def _location_on_next_line(log: WeightedLog, index: int) -> str | None:
    if index + 1 >= len(log.texts):
        return None
    arrow = ARROW_LOCATION.match(log.texts[index + 1])
    return arrow["location"] if arrow else None


def _location_of_python_exception(log: WeightedLog, index: int) -> str | None:
    if log.kind(index) not in ("exception", "compile"):  # a SyntaxError has the kind `compile`
        return None
    for text in reversed(log.texts[max(0, index - _MAX_LINES_FROM_FRAME_TO_ERROR) : index]):
        frame = _PYTHON_FRAME.match(text)
        if frame:
            return f"{frame['path']}:{frame['line']}"
    return None


def _location_of_python_crash(log: WeightedLog, index: int) -> str | None:
    """Return the innermost frame in the project's own code. After a crash, Python lists the innermost frame first."""
    if "Fatal Python error" not in log.texts[index]:
        return None
    for text in log.texts[index + 1 : index + _MAX_FATAL_ERROR_LINES]:
        frame = _PYTHON_FRAME.match(text)
        if frame and not _LIBRARY_PATH.search(frame["path"]):
            return f"{frame['path']}:{frame['line']}"
    return None


def _location_of_eslint_finding(log: WeightedLog, index: int) -> str | None:
    """ESLint prints a file's path once, and then the findings in that file on indented lines."""
    finding = _ESLINT_FINDING.match(log.texts[index])
    if finding is None or log.kind(index) != "lint":
        return None
    for text in reversed(log.texts[max(0, index - _MAX_LINES_FROM_FILE_TO_LINT_ERROR) : index]):
        if text and not text[0].isspace():
            return f"{text}:{finding['line']}"
    return None

"""Ties an error to what the lines around it add: the test that it is in, its file, the traceback that it ends."""

import re

from checks.rules.causes.evidence import CONSEQUENCE
from checks.rules.causes.reading import Reading

_SECTION_LINES = 400
_NEARBY = 12
_PYTEST_SECTION_ENDS = re.compile(r"-+ Captured .* -+$|=+ .* =+$|_{3,} .* _{3,}$")
_PYTHON_FRAME = re.compile(r'(?:E|\[rank\d+\]:)?\s+File "(.+)", line (\d+)')
_NEXT_TEST = re.compile(r"\s*(?:ok \d|# (?:Subtest|Starting))")
_ARROW = re.compile(r"\s*--> (\S+:\d+)")
_NODE_ID = re.compile(r"(?:FAILED|ERROR) (\S+?\.py)::(.+?)(?: - .*)?$")


def error_under(reading: Reading, heading: int, within: range) -> int | None:
    """The line that says what went wrong in the test, the hook or the file that a heading names."""
    texts, section = reading.texts, _section(reading, heading, within)
    if texts[heading].startswith(("_", "ImportError")):  # pytest: of chained errors, the last was raised
        marked = [at for at in section if texts[at].startswith("E ")]
        if starts := [at for at in marked if not texts[at - 1].startswith("E")]:
            block = [at for at in marked if at >= starts[-1]]
            return next((at for at in block if at in reading.known), block[0])
    if any(texts[at].startswith("Traceback (most") for at in section[:3]):
        return next((at for at in section[3:] if texts[at][:1].isalpha() and texts[at - 1][:1] == " "), None)
    if texts[heading].lstrip().startswith("not ok"):  # TAP: only what is indented, or a comment, is this test's
        section = range(section.start, next((at for at in section if texts[at][:1] not in " \t#" or _NEXT_TEST.match(texts[at])), section.stop))
    near = [at for at in section[:_NEARBY] if any(map(str.isalpha, texts[at])) and reading.lines[at].role == "output"]
    if reading.kind(heading) == "configure":
        return near[0] if near else None
    near = [at for at in near if reading.weights[at] != CONSEQUENCE and not texts[at].startswith("- hook id")]
    best = max(near, key=lambda at: min(reading.weights[at], 7), default=None)
    if best is not None and texts[best].endswith(":") and "panicked at" in texts[best] and best + 1 in section:
        return best + 1
    return best


def heading_over(reading: Reading, at: int, within: range) -> int | None:
    """The heading of the section that this line is in."""
    for other in range(at - 1, max(within.start, at - _SECTION_LINES) - 1, -1):
        if reading.is_heading(other):
            long = reading.texts[other].startswith(("_", "FAIL: ", "ERROR: "))
            return other if at in _section(reading, other, within) and (long or at - other <= _NEARBY) else None
    return None


def full_name(reading: Reading, heading: int, name: str) -> str:
    """pytest's heading has no file, and its summary has."""
    wanted = re.sub(r"\.(?![^\[]*\])", "::", name)
    for text in reading.texts[heading:]:
        if (found := _NODE_ID.match(text)) and found[2] == wanted:
            return f"{found[1]}::{wanted}"
    return name


def traceback_over(reading: Reading, at: int) -> int | None:
    for other in range(at - 1, max(0, at - _SECTION_LINES) - 1, -1):
        if reading.texts[other].endswith("Traceback (most recent call last):"):
            return other
        if not reading.texts[other].startswith((" ", "[rank")):
            break
    return None


def place_of(reading: Reading, at: int) -> str | None:
    """`file:line`, for tools that print it on a line of its own."""
    texts = reading.texts
    if at + 1 < len(texts) and (arrow := _ARROW.match(texts[at + 1])):
        return arrow[1]
    if reading.kind(at) in ("exception", "compile"):
        for text in reversed(texts[max(0, at - 4) : at]):
            if frame := _PYTHON_FRAME.match(text):
                return f"{frame[1]}:{frame[2]}"
    if reading.kind(at) == "lint" and (row := re.match(r"\s+(\d+):\d+ ", texts[at])):  # ESLint lists rows by file
        file = next((text for text in reversed(texts[max(0, at - 50) : at]) if text[:1].strip()), None)
        return file and f"{file}:{row[1]}"
    return None


def _section(reading: Reading, heading: int, within: range) -> range:
    stop = min(within.stop, heading + _SECTION_LINES)
    for at in range(heading + 1, stop):
        if reading.is_heading(at) or _PYTEST_SECTION_ENDS.match(reading.texts[at]) or reading.distance(at - 1, at) > 1:
            return range(heading + 1, at)
    return range(heading + 1, stop)

"""Ties an error to what the lines around it add: the test that it is in, its file, the traceback that it ends."""

import re

from checks.explain.causes.evidence import COMPLAINT, CONSEQUENCE, LABELLED, is_frame, is_passing
from checks.explain.causes.reading import ARROW, Reading

_SECTION_LINES = 400  # of pytest and unittest, whose sections have a clear end
_NEARBY = 12
_SECTION_ENDS = re.compile(r"-+ Captured .* -+$|=+ .* =+$|_{3,} .* _{3,}$|\s*# (?:Subtest|Starting)")
_PYTEST = re.compile(r"_+ |ImportError while")
_PYTHON_FRAME = re.compile(r'(?:E|\[rank\d+\]:)?\s+File "(.+)", line (\d+)')
_LIBRARY = re.compile(r"(?i)[/\\]lib[/\\](?:python|site-packages)|^<")
_TRACEBACK = "Traceback (most recent call last):"
_NODE_ID = re.compile(r"(?:FAILED|ERROR) (\S+?\.py)::(.+?)(?: - .*)?$")
# Under a heading, these only lead up to the message.
_PREAMBLE = re.compile(
    r"\s*(?:- (?:hook id|exit code|duration)|Error Trace:|Error Message:|#?\s*at \S+ line|(?:failureType|location):"
    r"|thread '.* panicked at \S+:$|error: \|-?$|Execution failed for task|note: )"
)


def error_under(reading: Reading, heading: int, within: range) -> int | None:
    """The line that says what went wrong in the test, the hook or the file that a heading names."""
    texts, section = reading.texts, _section(reading, heading, within)
    if _PYTEST.match(texts[heading]):  # of chained errors, the last was raised
        marked = [at for at in section if texts[at].startswith("E ")]
        if starts := [at for at in marked if not texts[at - 1].startswith("E")]:
            block = [at for at in marked if at >= starts[-1]]
            return next((at for at in block if at in reading.known), block[0])
    if _opens_traceback(reading, section):
        ends = [at for at in section if texts[at][:1].isalpha() and texts[at - 1].startswith("  ")]
        return next((at for at in reversed(ends) if at in reading.known), ends[0] if ends else None)
    near = [
        at
        for at in section[:_NEARBY]
        if any(map(str.isalpha, texts[at])) and not _PREAMBLE.match(texts[at]) and not is_frame(texts[at])
        if reading.lines[at].role in ("output", "flagged") and reading.weights[at] != CONSEQUENCE
    ]
    if reading.kind(heading) != "test-failure":
        return next((at for at in near if at in reading.known), near[0] if near else None)
    best = max(near, key=lambda at: min(reading.weights[at], LABELLED + 1), default=None)
    sure = reading.known[heading].cause.weight >= LABELLED + 1  # or what follows may be the next test's name
    return best if best is not None and (sure or reading.weights[best] >= COMPLAINT) else None


def heading_of(reading: Reading, at: int, within: range) -> int | None:
    """The heading of the section that this line is in. Of a test and its subtest, the subtest's."""
    if reading.is_heading(at):
        while at + 1 in within and reading.is_heading(at + 1) and reading.texts[at + 1].startswith(" "):
            if not reading.texts[at + 1].strip().startswith("---") or "/" in reading.texts[at]:
                break
            at += 1
        return at
    for other in reversed(range(max(within.start, at - _SECTION_LINES), at)):
        if reading.is_heading(other):
            section = _section(reading, other, within)
            long = _PYTEST.match(reading.texts[other]) or _opens_traceback(reading, section)
            return other if at in (section if long else section[:_NEARBY]) else None
    return None


def name_in(reading: Reading, heading: int) -> str | None:
    """pytest's heading has no file, so the name is looked up in its summary."""
    name = reading.known[heading].subject
    if name and _PYTEST.match(reading.texts[heading]):
        wanted = re.sub(r"\.(?![^\[]*\])", "::", name)
        for text in reading.texts[heading:]:
            if (found := _NODE_ID.match(text)) and found[2] == wanted:
                return f"{found[1]}::{wanted}"
    if reading.kind(heading) == "test-failure" and re.match(r"\s*\d+\)", text := reading.texts[heading]):
        # Mocha gives each level of a name a line, and Minitest the whole name the next one.
        after = [each.strip() for each in reading.texts[heading + 1 : heading + 7] if each]
        last = next((at for at, each in enumerate(after) if each.endswith(":")), None)
        if last is not None and not (name and text.endswith(":")) and not any(": " in each for each in after[:last]):
            return " ".join(filter(None, [name, *after[: last + 1]])).removesuffix(":")
    return name


def traceback_over(reading: Reading, at: int) -> int | None:
    for other in reversed(range(max(0, at - _SECTION_LINES), at)):
        if reading.texts[other].endswith(_TRACEBACK):
            return other
        if not reading.texts[other].startswith((" ", "[rank")):
            break
    return None


def place_of(reading: Reading, at: int) -> str | None:
    """`file:line`, for tools that print it on a line of its own."""
    texts = reading.texts
    if at + 1 < len(texts) and (arrow := ARROW.match(texts[at + 1])):
        return arrow[1]
    if reading.kind(at) in ("exception", "compile"):
        for text in reversed(texts[max(0, at - 4) : at]):
            if frame := _PYTHON_FRAME.match(text):
                return f"{frame[1]}:{frame[2]}"
    if "Fatal Python error" in texts[at]:  # its frames follow, the innermost first
        frames = filter(None, map(_PYTHON_FRAME.match, texts[at + 1 : at + _NEARBY]))
        return next((f"{frame[1]}:{frame[2]}" for frame in frames if not _LIBRARY.search(frame[1])), None)
    if reading.kind(at) == "lint" and (row := re.match(r"\s+(\d+):\d+ ", texts[at])):  # ESLint lists rows by file
        file = next((text for text in reversed(texts[max(0, at - 50) : at]) if text[:1].strip()), None)
        return file and f"{file}:{row[1]}"
    return None


def _opens_traceback(reading: Reading, section: range) -> bool:
    return any(reading.texts[at] == _TRACEBACK for at in section[:3])


def _section(reading: Reading, heading: int, within: range) -> range:
    stop, long = min(within.stop, heading + _SECTION_LINES), _PYTEST.match(reading.texts[heading])
    for at in range(heading + 1, stop):
        text = reading.texts[at]
        if _SECTION_ENDS.match(text) or reading.distance(at - 1, at) > 1:
            return range(heading + 1, at)
        if not long and (reading.is_heading(at) or (is_passing(text) and not text.startswith("    "))):
            return range(heading + 1, at)
    return range(heading + 1, stop)

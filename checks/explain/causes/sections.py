"""Reads the sections in which test runners and similar tools report a failure.

A section starts with a heading that names what failed, such as pytest's `____ test_add ____` or Go's
`--- FAIL: TestAdd`. One of the lines below the heading says why. `known.toml` lists the headings. All positions are
indexes of lines, and `within` is the region of the log that is searched.
"""

import re

from checks.explain.causes.tracebacks import TRACEBACK_START
from checks.explain.causes.weighted_log import WeightedLog
from checks.explain.causes.weights import CONSEQUENCE, ERROR_LABEL, FAILURE_WORD, is_progress_line, is_stack_frame

_MAX_SECTION_LINES = 400  # this applies to pytest and unittest, whose sections have a clear end
_MAX_SHORT_SECTION_LINES = 12  # with any other tool, the error must be this close to the heading
_MAX_LINES_BEFORE_TRACEBACK = 3  # unittest's traceback starts within this many lines of its heading
_MAX_NAME_LINES = 6
_RELIABLE_WEIGHT = ERROR_LABEL + 1  # a line with this weight matches the exact wording of a known tool

# "____ test_add ____" or "ImportError while loading conftest"
_PYTEST_HEADING = re.compile(r"_+ |ImportError while")
# A line of pytest's short summary, such as "FAILED tests/test_a.py::test_add - assert 1 == 2".
_PYTEST_SUMMARY_LINE = re.compile(r"(?:FAILED|ERROR) (?P<path>\S+?\.py)::(?P<name>.+?)(?: - .*)?$")
# The dot in "TestSum.test_total", but not the one in "test_total[1.5]".
_DOT_OUTSIDE_BRACKETS = re.compile(r"\.(?![^\[]*\])")
# "  1) Ledger"
_NUMBERED_HEADING = re.compile(r"\s*\d+\)")
# "--- Captured stdout call ---", "=== short test summary ===", "___ test_next ___" or "# Subtest: next"
_END_OF_SECTION = re.compile(r"-+ Captured .* -+$|=+ .* =+$|_{3,} .* _{3,}$|\s*# (?:Subtest|Starting)")
# Lines that tools print between a heading and the error, such as "- hook id: ruff" or "Error Message:".
_LEADS_UP_TO_ERROR = re.compile(
    r"\s*(?:- (?:hook id|exit code|duration)|Error Trace:|Error Message:|#?\s*at \S+ line|(?:failureType|location):"
    r"|thread '.* panicked at \S+:$|error: \|-?$|Execution failed for task|note: )"
)


def find_heading(log: WeightedLog, index: int, within: range) -> int | None:
    """Return the heading of the section that contains the line at `index`, or None if the line is in no section."""
    if log.is_heading(index):
        return _subtest_heading(log, index, within)
    for heading in reversed(range(max(within.start, index - _MAX_SECTION_LINES), index)):
        if not log.is_heading(heading):
            continue
        section = _section_below(log, heading, within)
        if not _is_pytest_heading(log, heading) and not _starts_with_traceback(log, section):
            section = section[:_MAX_SHORT_SECTION_LINES]
        return heading if index in section else None
    return None


def find_error_below(log: WeightedLog, heading: int, within: range) -> int | None:
    """Return the line that says what went wrong in the test, the hook or the file that a heading names."""
    section = _section_below(log, heading, within)
    if _is_pytest_heading(log, heading):
        error = _last_pytest_error(log, section)
        if error is not None:
            return error
    if _starts_with_traceback(log, section):
        return _last_exception(log, section)

    messages = [index for index in section[:_MAX_SHORT_SECTION_LINES] if _may_be_error_message(log, index)]
    if not messages:
        return None
    if log.kind(heading) != "test-failure":
        return _first_known_or_else_first(log, messages)
    # All reliable lines rank equally, so the first of them wins.
    best = max(messages, key=lambda index: min(log.weights[index], _RELIABLE_WEIGHT))
    # After a generic heading such as "rows ... FAIL", an ordinary line may just be the name of the next test.
    is_reliable_heading = log.known[heading].cause.weight >= _RELIABLE_WEIGHT
    if is_reliable_heading or log.weights[best] >= FAILURE_WORD:
        return best
    return None


def full_name(log: WeightedLog, heading: int) -> str | None:
    """Return the name of what a heading says has failed. Some tools give a part of the name on other lines."""
    name = log.known[heading].subject
    if name and _is_pytest_heading(log, heading):
        return _pytest_node_id(log, heading, name) or name
    if log.kind(heading) == "test-failure" and _NUMBERED_HEADING.match(log.texts[heading]):
        return _name_on_several_lines(log, heading, name) or name
    return name


def _is_pytest_heading(log: WeightedLog, heading: int) -> bool:
    return _PYTEST_HEADING.match(log.texts[heading]) is not None


def _section_below(log: WeightedLog, heading: int, within: range) -> range:
    """Return the indexes of the lines that belong to a heading."""
    is_pytest = _is_pytest_heading(log, heading)
    end = min(within.stop, heading + _MAX_SECTION_LINES)
    for index in range(heading + 1, end):
        follows_gap = log.distance(index - 1, index) > 1
        # pytest's sections quote source code, which could be mistaken for the result of another test.
        starts_next_result = not is_pytest and _is_result_of_another_test(log, index)
        if follows_gap or starts_next_result or _END_OF_SECTION.match(log.texts[index]):
            return range(heading + 1, index)
    return range(heading + 1, end)


def _is_result_of_another_test(log: WeightedLog, index: int) -> bool:
    text = log.texts[index]
    is_indented = text.startswith("    ")
    return log.is_heading(index) or (is_progress_line(text) and not is_indented)


def _subtest_heading(log: WeightedLog, heading: int, within: range) -> int:
    """Go indents the heading of a failed subtest below that of its test. Return the subtest's, if there is one."""
    while heading + 1 in within and log.is_heading(heading + 1):
        next_text = log.texts[heading + 1]
        is_indented_go_heading = next_text.startswith(" ") and next_text.lstrip().startswith("---")
        is_subtest_already = "/" in log.texts[heading]
        if is_subtest_already or not is_indented_go_heading:
            break
        heading += 1
    return heading


def _last_pytest_error(log: WeightedLog, section: range) -> int | None:
    """Return the error in the last group of `E` lines. If exceptions are chained, that is the one that was raised."""
    error_lines = [index for index in section if log.texts[index].startswith("E ")]
    group_starts = [index for index in error_lines if not log.texts[index - 1].startswith("E")]
    if not group_starts:
        return None
    last_group = [index for index in error_lines if index >= group_starts[-1]]
    return _first_known_or_else_first(log, last_group)


def _starts_with_traceback(log: WeightedLog, section: range) -> bool:
    return any(log.texts[index] == TRACEBACK_START for index in section[:_MAX_LINES_BEFORE_TRACEBACK])


def _last_exception(log: WeightedLog, section: range) -> int | None:
    """Return the exception of the last traceback in a section. It is the unindented line after the frames."""
    exceptions = [index for index in section if log.texts[index][:1].isalpha() and log.texts[index - 1][:2] == "  "]
    for index in reversed(exceptions):
        if index in log.known:
            return index
    return exceptions[0] if exceptions else None


def _may_be_error_message(log: WeightedLog, index: int) -> bool:
    text = log.texts[index]
    if not log.lines[index].is_from_command or log.weights[index] == CONSEQUENCE:
        return False
    if _LEADS_UP_TO_ERROR.match(text) or is_stack_frame(text):
        return False
    return any(character.isalpha() for character in text)


def _first_known_or_else_first(log: WeightedLog, indexes: list[int]) -> int:
    for index in indexes:
        if index in log.known:
            return index
    return indexes[0]


def _pytest_node_id(log: WeightedLog, heading: int, name: str) -> str | None:
    """Look a test up in pytest's short summary, which gives the file that the heading leaves out."""
    name_in_node_id = _DOT_OUTSIDE_BRACKETS.sub("::", name)
    for text in log.texts[heading:]:
        summary = _PYTEST_SUMMARY_LINE.match(text)
        if summary and summary["name"] == name_in_node_id:
            return f"{summary['path']}::{name_in_node_id}"
    return None


def _name_on_several_lines(log: WeightedLog, heading: int, first_part: str | None) -> str | None:
    """Join the parts of a test's name, of which the last ends with a colon.

    Mocha puts each level of a name on a separate line, and Minitest puts the whole name below the heading.
    """
    if first_part and log.texts[heading].endswith(":"):  # the heading has the whole name
        return None
    parts = [first_part] if first_part else []
    for text in log.texts[heading + 1 : heading + 1 + _MAX_NAME_LINES]:
        part = text.strip()
        if part.endswith(":"):
            return " ".join([*parts, part.removesuffix(":")])
        if ": " in part:  # this is the error message already, so the name did not continue
            return None
        if part:
            parts.append(part)
    return None

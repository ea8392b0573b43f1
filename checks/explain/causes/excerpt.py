"""Chooses the lines to quote around the line that shows the cause. All positions are indexes of lines."""

from checks.explain.causes.weighted_log import WeightedLog
from checks.explain.explanation import MAX_EXCERPT_LINES

_CONTEXT_LINES = 4  # by default, the excerpt starts this many lines before the cause
# A line's weight is divided by this plus its distance from the cause, so that nearby evidence counts most.
_DISTANCE_OFFSET = 4
# How much evidence the excerpt must gain for each line that it moves away from its preferred start.
_COST_OF_LEAVING_DEFAULT_START = 0.15
_COST_OF_LEAVING_REPORT_START = 1.0


def choose_excerpt(log: WeightedLog, cause: int, within: range, report_start: int | None = None) -> range:
    """Return consecutive lines that include `cause`, and as many other lines with a weight as possible.

    `report_start` is the heading or the first line of the traceback that the cause belongs to. The excerpt starts
    there if that leaves room for the cause and a few lines after it.
    """
    available = _available_lines(log, cause, within)
    if report_start is None:
        preferred_start = cause - _CONTEXT_LINES
        cost_per_line = _COST_OF_LEAVING_DEFAULT_START
    else:
        preferred_start = max(report_start, cause - MAX_EXCERPT_LINES + _CONTEXT_LINES)
        cost_per_line = _COST_OF_LEAVING_REPORT_START

    def value(excerpt: range) -> float:
        evidence = sum(log.weights[index] / (_DISTANCE_OFFSET + abs(index - cause)) for index in excerpt)
        return evidence - abs(excerpt.start - preferred_start) * cost_per_line

    if len(available) <= MAX_EXCERPT_LINES:
        return _without_blank_ends(log, available, cause)
    last_start = min(cause, available.stop - MAX_EXCERPT_LINES)
    excerpts = [range(start, start + MAX_EXCERPT_LINES) for start in range(available.start, last_start + 1)]
    return _without_blank_ends(log, max(excerpts, key=value), cause)


def _available_lines(log: WeightedLog, cause: int, within: range) -> range:
    """Return the lines that can share an excerpt with `cause`. An excerpt must not span a gap in a large log."""
    earliest = max(within.start, cause - MAX_EXCERPT_LINES + 1)
    first = cause
    while first > earliest and log.distance(first - 1, first) == 1:
        first -= 1

    latest = min(within.stop - 1, cause + MAX_EXCERPT_LINES - 1)
    last = cause
    while last < latest and log.distance(last, last + 1) == 1:
        last += 1
    while last > cause and not log.texts[last]:
        last -= 1
    return range(first, last + 1)


def _without_blank_ends(log: WeightedLog, excerpt: range, cause: int) -> range:
    shown = [index for index in excerpt if log.texts[index] or index == cause]
    return range(shown[0], shown[-1] + 1)

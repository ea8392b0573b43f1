"""Chooses the lines to quote around the one that shows the cause."""

from checks.explain.causes.reading import Reading
from checks.explain.explanation import EXCERPT_LINES

_LEAD = 4  # lines before the cause, where nothing argues for more or fewer


def around(reading: Reading, at: int, within: range, opening: int | None = None) -> range:
    """Consecutive lines with `at` among them. They start at `opening`, a heading or a traceback, where that fits."""
    first, last = at, at
    while first > max(within.start, at - EXCERPT_LINES + 1) and reading.distance(first - 1, first) == 1:
        first -= 1
    while last < min(within.stop - 1, at + EXCERPT_LINES - 1) and reading.distance(last, last + 1) == 1:
        last += 1
    while last > at and not reading.texts[last]:
        last -= 1
    wanted = at - _LEAD if opening is None else max(opening, at - EXCERPT_LINES + _LEAD)

    def worth(start: int) -> float:
        evidence = sum(
            reading.weights[each] / (4 + abs(each - at)) for each in range(start, min(last + 1, start + EXCERPT_LINES))
        )
        return evidence - abs(start - wanted) * (0.15 if opening is None else 1)

    start = max(range(first, max(first, min(at, last - EXCERPT_LINES + 1)) + 1), key=worth)
    end = min(last, start + EXCERPT_LINES - 1)
    while start < at and not reading.texts[start]:
        start += 1
    while end > at and not reading.texts[end]:
        end -= 1
    return range(start, end + 1)

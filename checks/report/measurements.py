"""Formats the numbers of a measurement for a table, in the same way for every format."""

from collections.abc import Sequence
from dataclasses import dataclass

from checks.core.markdown_code import code_span
from checks.core.messages import MessageCatalog
from checks.core.report import Measurement

_MIN_DIGITS = 4
_MAX_DIGITS = 17
_MAX_ROWS_IN_DESCRIPTION = 40


@dataclass(frozen=True)
class MeasurementRow:
    name: str
    key: str
    base: str
    head: str
    change: str
    result: str
    status: str

    @classmethod
    def of(cls, row: Measurement, say: MessageCatalog) -> "MeasurementRow":
        digits = _digits_that_differ(row)
        base, head = ("-" if value is None else _format_number(value, digits) for value in (row.base, row.head))
        result = say(f"measure.{row.status}")
        if row.moved_items:
            result = say("measure.moved-items", status=result, count=row.moved_items, total=row.items)
        key = say("measure.mean-of", key=row.key, count=row.items) if row.items else row.key
        return cls(row.name, key, base, head, _describe_change(row, say), result, row.status)


def markdown_table(rows: Sequence[Measurement], say: MessageCatalog) -> list[str]:
    """Return the lines of the table that goes into a drafted description."""
    headings = ("measure.name", "compare.before", "compare.after", "measure.change", "column.result")
    lines = ["| " + " | ".join(map(say, headings)) + " |", "|---|--:|--:|--:|---|"]
    for row in (MeasurementRow.of(row, say) for row in rows[:_MAX_ROWS_IN_DESCRIPTION]):
        name = code_span(" ".join(f"{row.name}: {row.key}".split())).replace("|", "\\|")
        lines.append(f"| {name} | {row.base} | {row.head} | {row.change} | {row.result} |")
    return lines


def _digits_that_differ(row: Measurement) -> int:
    """Return enough significant digits that two numbers which are meant to differ do not look the same."""
    if row.base is None or row.head is None or row.status in ("same", "unclear"):
        return _MIN_DIGITS
    candidates = range(_MIN_DIGITS, _MAX_DIGITS)
    return next((digits for digits in candidates if f"{row.base:.{digits}g}" != f"{row.head:.{digits}g}"), _MIN_DIGITS)


def _format_number(value: float, digits: int) -> str:
    return f"{value:.0f}" if 10**digits <= abs(value) < 1e15 else f"{value:.{digits}g}"


def _describe_change(row: Measurement, say: MessageCatalog) -> str:
    if row.base is None or row.head is None:
        return "-"
    base = row.base

    def relative(change: float) -> str:
        return f"{100 * change / abs(base):+z.1f}%" if base else f"{change:+z.3g}"

    change = row.head - base
    if row.interval:
        return say(
            "measure.interval", change=relative(change), low=relative(row.interval[0]), high=relative(row.interval[1])
        )
    if not change:
        return "0"
    return f"{change:+.3g}, {relative(change)}" if base else relative(change)

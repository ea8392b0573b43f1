"""Reads the numbers that one run of a measurement gave."""

import json
import math
from typing import Any

from checks.core.messages import Message

Numbers = dict[str, float | list[float]]
"""The result of one run, by key."""

MAX_OUTPUT_BYTES = 16 * 1024**2
_MAX_NUMBERS = 100_000
_MAX_QUOTED_CHARACTERS = 80


class NoNumbers(Exception):
    def __init__(self, reason: Message) -> None:
        super().__init__(reason.key)
        self.reason = reason


def read_numbers(text: str) -> Numbers:
    """Read a JSON object of numbers and lists of numbers, or the JSON that pytest-benchmark writes."""
    try:
        content = json.loads(text)
    except (ValueError, RecursionError):
        content = None
    if not isinstance(content, dict) or not content:
        shown = text.strip()[:_MAX_QUOTED_CHARACTERS].replace("`", "'")
        raise NoNumbers(Message("measure.not-json", text=shown) if shown else Message("measure.no-output"))
    if isinstance(content.get("benchmarks"), list) and "machine_info" in content:
        content = _medians_of_benchmarks(content["benchmarks"])

    numbers: Numbers = {}
    for key, value in content.items():
        items = value if isinstance(value, list) else [value]
        if not items or not all(map(_is_finite_number, items)):
            shown = json.dumps(next((item for item in items if not _is_finite_number(item)), value))
            raise NoNumbers(Message("measure.not-number", key=key, value=shown[:_MAX_QUOTED_CHARACTERS]))
        numbers[key] = [float(item) for item in items] if isinstance(value, list) else float(value)
    if sum(len(value) if isinstance(value, list) else 1 for value in numbers.values()) > _MAX_NUMBERS:
        raise NoNumbers(Message("measure.too-many", count=f"{_MAX_NUMBERS:,}"))
    return numbers


def _is_finite_number(value: object) -> bool:
    return (
        isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 1e150 and math.isfinite(value)
    )


def _medians_of_benchmarks(benchmarks: list[Any]) -> dict[str, object]:
    try:
        medians = {str(benchmark["fullname"]): benchmark["stats"]["median"] for benchmark in benchmarks}
    except (KeyError, TypeError):
        medians = {}
    if not medians:
        raise NoNumbers(Message("measure.no-benchmarks"))
    return medians

"""Receives the values of expressions from instrumented code, which tell the search that an input did something new.

Each instrumented expression is a *site* with a number. A *feature* is a site together with a rough class of its value,
such as "empty" or "negative", or with how close the two operands of a comparison were.
"""

from __future__ import annotations

import math
from typing import Any, TypeVar

Value = TypeVar("Value")

FEATURES_PER_SITE = 64
_MAX_VALUES_PER_SITE = 12  # later rounds of a loop run at almost full speed
_MAX_COMPARISONS = 16
_MAX_OBSERVED_VALUES = 24
_MAX_OPERAND_LENGTH = 80
_SIZED_TYPES = (str, bytes, list, tuple, dict, set, frozenset)
_NUMBER_TYPES = (int, float)
_FIRST_SIZED_CLASS = 12
_FIRST_DISTANCE_CLASS = 40
_REACHED_CLASS = 63

features: set[int] = set()
comparisons: list[tuple[str, str]] = []
_counts: dict[int, int] = {}
_last_values: dict[int, object] = {}


def reset() -> None:
    for collection in (features, comparisons, _counts, _last_values):
        collection.clear()


def observed_values() -> list[str]:
    """Return the short strings and the numbers that the sites had last."""
    return list({str(value): None for value in _last_values.values() if value is not None})[:_MAX_OBSERVED_VALUES]


def reach(site: int) -> None:
    """Note that a site is about to be evaluated, since it gives no value if it raises."""
    features.add(site * FEATURES_PER_SITE + _REACHED_CLASS)


def observe(site: int, value: Value, is_right_operand: bool = False) -> Value:
    """Note `value` and return it. The left operand of a comparison is the site just before the right operand."""
    count = _counts.get(site, 0)
    if count < _MAX_VALUES_PER_SITE:
        _counts[site] = count + 1
        _last_values[site] = value if _is_small_literal(value) else None
        features.add(site * FEATURES_PER_SITE + _value_class(value))
        if is_right_operand:
            _observe_comparison(site, _last_values.get(site - 1), _last_values[site])
    return value


def _is_small_literal(value: Any) -> bool:
    kind = type(value)
    if kind is str or kind is bytes:
        return len(value) <= _MAX_OPERAND_LENGTH
    return (kind is int and value.bit_length() < 256) or (kind is float and math.isfinite(value))


def _value_class(value: Any) -> int:
    """Only the built-in types are examined, so that none of the project's methods is called."""
    kind = type(value)
    if value is None:
        return 1
    if kind is bool:
        return 3 if value else 2
    if kind is int or kind is float:
        sign_class = 0 if value < 0 else 1 if value == 0 else 2 if value <= 1 else 3
        return 4 + sign_class + 4 * (kind is float)
    for index, sized_type in enumerate(_SIZED_TYPES):
        if kind is sized_type:
            return _FIRST_SIZED_CLASS + 3 * index + min(len(value), 2)
    return 0


def _observe_comparison(site: int, left: Any, right: Any) -> None:
    if left is None or right is None:
        return
    pair = (repr(left), repr(right))
    if len(comparisons) < _MAX_COMPARISONS and pair not in comparisons:
        comparisons.append(pair)
    if type(left) in _NUMBER_TYPES and type(right) in _NUMBER_TYPES:
        # An input that brings the operands four times closer has another class, so the search keeps it.
        relative_distance = abs(left - right) / (max(abs(left), abs(right)) or 1)
        closeness = min(9, max(0, round(-math.log(relative_distance, 4)))) if relative_distance else 10
        features.add(site * FEATURES_PER_SITE + _FIRST_DISTANCE_CLASS + 2 * closeness + (left < right))

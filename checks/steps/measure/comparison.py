"""Turns the numbers of one or more rounds into the rows of the report, and gives each row its status."""

import statistics
from collections.abc import Iterator, Sequence

from checks.core.report import Measurement, MeasurementStatus
from checks.steps.measure.intervals import confidence_interval
from checks.steps.measure.numbers import Numbers
from checks.steps.measure.policy import Limit, MeasurementPolicy

BLOCKING_STATUSES = ("worse", "changed", "removed")

# The chance that one look at the intervals gives a false alarm for some key. It is low because each round has a look.
_ERROR_RATE = 0.005
_MAX_ITEMS_SHOWN = 10
_ROUNDING = 1e-12  # so that a move of exactly the tolerance, as from 0.81 to 0.78, is within it


def compare_rounds(
    name: str, policy: MeasurementPolicy, base: Sequence[Numbers], head: Sequence[Numbers]
) -> list[Measurement]:
    """Return a row for each key. A list gets one for its mean, and one for each of the items that moved the most."""
    rows: list[Measurement] = []
    keys = list({**head[0], **base[0]})
    for key in keys:
        base_values = [numbers[key] for numbers in base if key in numbers]
        head_values = [numbers[key] for numbers in head if key in numbers]
        rows += _rows_for_key(name, key, base_values, head_values, policy.limit_for(key), _ERROR_RATE / len(keys))
    return rows


def status_of(row: Measurement, limit: Limit) -> MeasurementStatus:
    """Judge a row by its numbers alone. The bot does so again, under the base branch's policy."""
    if row.base is None or row.head is None:
        return "added" if row.head is not None else "removed"
    low, high = row.interval or (row.head - row.base,) * 2
    allowed = limit.allowed_move(row.base) + _ROUNDING * abs(row.base) * bool(limit.allowed_move(row.base))
    if low > allowed or high < -allowed:
        if limit.better is None:
            return "changed"
        return "better" if (low > allowed) == (limit.better == "higher") else "worse"
    # Where one direction is better, it is enough to know that the number has not got worse.
    is_not_too_low = low >= -allowed or limit.better == "lower"
    is_not_too_high = high <= allowed or limit.better == "higher"
    return "same" if is_not_too_low and is_not_too_high else "unclear"


def _rows_for_key(
    name: str,
    key: str,
    base: Sequence[float | list[float]],
    head: Sequence[float | list[float]],
    limit: Limit,
    error_rate: float,
) -> Iterator[Measurement]:
    def row(row_key: str, base_values: Sequence[float], head_values: Sequence[float], rate: float) -> Measurement:
        interval = None
        rounds = min(len(base_values), len(head_values))
        if rounds > 1 and (len(set(base_values)) > 1 or len(set(head_values)) > 1):
            interval = confidence_interval([head_values[index] - base_values[index] for index in range(rounds)], rate)
        means = [
            statistics.fmean(values) if len(set(values)) > 1 else next(iter(values), None)
            for values in (base_values, head_values)
        ]
        unjudged = Measurement(name=name, key=row_key, base=means[0], head=means[1], status="same", interval=interval)
        return unjudged.model_copy(update={"status": status_of(unjudged, limit)})

    base_lists, head_lists = (
        [value if isinstance(value, list) else [value] for value in side] for side in (base, head)
    )
    whole = row(key, list(map(statistics.fmean, base_lists)), list(map(statistics.fmean, head_lists)), error_rate)
    if not any(isinstance(value, list) for value in (*base, *head)) or not base or not head:
        yield whole
        return

    base_lengths, head_lengths = ({len(items) for items in side} for side in (base_lists, head_lists))
    if len(base_lengths | head_lengths) > 1:
        yield whole
        if whole.interval is None:  # a list of timings may have any length, but a list of results may not
            yield Measurement(
                name=name, key=f"len({key})", base=max(base_lengths), head=max(head_lengths), status="changed"
            )
        return

    (length,) = base_lengths
    moved = []
    for index in range(length):
        base_items, head_items = ([items[index] for items in side] for side in (base_lists, head_lists))
        if base_items != head_items:
            item = row(f"{key}[{index}]", base_items, head_items, error_rate / length)
            moved += [item] if item.status in BLOCKING_STATUSES else []
    moved.sort(key=lambda item: -abs((item.head or 0) - (item.base or 0)))
    status = moved[0].status if moved else whole.status
    yield whole.model_copy(update={"status": status, "items": length, "moved_items": len(moved)})
    yield from moved[:_MAX_ITEMS_SHOWN]

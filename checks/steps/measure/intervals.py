"""Confidence intervals for the mean of a few paired differences, from Student's t distribution."""

import math
import statistics
from collections.abc import Sequence
from functools import cache

_BISECTION_STEPS = 60


def confidence_interval(differences: Sequence[float], error_rate: float) -> tuple[float, float]:
    """Return the interval that misses the true mean with the chance `error_rate`. It needs two or more differences."""
    mean = statistics.fmean(differences)
    standard_error = statistics.stdev(differences) / math.sqrt(len(differences))
    margin = t_quantile(len(differences) - 1, error_rate) * standard_error
    return mean - margin, mean + margin


@cache
def t_quantile(degrees_of_freedom: int, error_rate: float) -> float:
    """Return the `t` that the distribution's absolute value exceeds with the chance `error_rate`."""
    low, high = 0.0, math.pi / 2
    for _ in range(_BISECTION_STEPS):
        middle = (low + high) / 2
        if _chance_within(middle, degrees_of_freedom) < 1 - error_rate:
            low = middle
        else:
            high = middle
    return math.sqrt(degrees_of_freedom) * math.tan(high)


def _chance_within(angle: float, degrees_of_freedom: int) -> float:
    """Return the chance that |t| is below `sqrt(degrees_of_freedom) * tan(angle)`, which is a finite series."""
    is_odd = degrees_of_freedom % 2 == 1
    term = math.cos(angle) if is_odd else 1.0
    series = 0.0
    for power in range(is_odd, degrees_of_freedom - 1, 2):
        series += term
        term *= math.cos(angle) ** 2 * (power + 1) / (power + 2)
    if is_odd:
        return (angle + math.sin(angle) * series) * 2 / math.pi
    return math.sin(angle) * series

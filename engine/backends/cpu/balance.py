"""Rescales a matrix's columns before quantisation, as AWQ and SmoothQuant do, but without calibration data.

A column's rounding error matters in proportion to the size of its input. Inputs are likely to be large where the
weights are small, or where the preceding norm has a large gain. Such a column is scaled up, and its input is scaled
down by the same factor. No column is scaled down: a few large weights often meet a large input, and enlarging that
input would increase the error of every row.

The rows of an embedding also have a large common mean, which would use up the codes without telling the rows apart.
That mean is subtracted, and multiplied in float.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

SAMPLE_ROWS = 256  # enough to estimate a column's magnitude to within a few per cent
_MAGNITUDE_EXPONENT = 1.4  # chosen by KL divergence on SmolLM2's three sizes
# These two are estimates.
_MAX_RATIO = 16  # limits how far a column's magnitude, or its norm's gain, counts as differing from the median
_MIN_MEAN_FRACTION = 0.05  # of the sum of squares; a smaller mean is not worth a dot product with every token
_EPSILON = 1e-30  # prevents division by zero


class Balance(NamedTuple):
    """The original matrix is (the matrix to quantise) * column_scales + mean."""

    column_scales: NDArray[np.float32]
    mean: NDArray[np.float32] | None


def balance(rows: NDArray[np.float32], norm_gain: NDArray[np.float32] | None) -> Balance:
    """Chooses the column scales and the mean from a sample of a matrix's rows, and the gain of the norm before it."""
    mean = rows.mean(axis=0)
    subtract_mean = len(rows) >= SAMPLE_ROWS and (mean**2).mean() > _MIN_MEAN_FRACTION * (rows**2).mean()
    magnitudes = np.abs(rows - mean if subtract_mean else rows)
    relative_to_row = magnitudes / (magnitudes.mean(axis=1, keepdims=True) + _EPSILON)
    column_magnitudes = _relative_to_median(relative_to_row.mean(axis=0))
    column_scales = column_magnitudes.clip(1 / _MAX_RATIO, 1) ** _MAGNITUDE_EXPONENT
    if norm_gain is not None:
        column_scales /= _relative_to_median(np.abs(norm_gain)).clip(1, _MAX_RATIO)
    return Balance(column_scales, mean if subtract_mean else None)


def _relative_to_median(values: NDArray[np.float32]) -> NDArray[np.float32]:
    return values / np.float32(np.median(values) + _EPSILON)

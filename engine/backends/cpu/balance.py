"""Evens out a matrix before it is quantised, from a sample of its rows and with no sample text."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

SAMPLE_ROWS = 256  # enough to know a column's size within a few per cent
_MOST_FACTOR = 16
_EAGERNESS = 1.4  # a power of a column's size, chosen by KL divergence on SmolLM2's three sizes
_LEAST_MEAN_SHARE = 0.05  # of the squares; a smaller mean is not worth its product with every token


class Balance(NamedTuple):
    """The matrix is (what is quantised) x sizes + mean."""

    sizes: NDArray[np.float32]
    mean: NDArray[np.float32] | None


def balance(rows: NDArray[np.float32], norm_gain: NDArray[np.float32] | None) -> Balance:
    """The rows of an embedding have much in common, which would use up levels and tell no row from another.

    A column's rounding error counts as much as its input is large. Large inputs are likely where the weights are small,
    or the gain of the norm before them is large. Such a column is stretched, and its input shrunk by as much.
    No column is shrunk: a few large weights often meet a large input, which would then swell every row's error.
    """
    mean = rows.mean(axis=0)
    centred = len(rows) >= SAMPLE_ROWS and (mean**2).mean() > _LEAST_MEAN_SHARE * (rows**2).mean()
    magnitudes = np.abs(rows - mean if centred else rows)
    shares = magnitudes / (magnitudes.mean(axis=1, keepdims=True) + 1e-30)
    sizes = _against_median(shares.mean(axis=0)).clip(1 / _MOST_FACTOR, 1) ** _EAGERNESS
    if norm_gain is not None:
        sizes /= _against_median(np.abs(norm_gain)).clip(1, _MOST_FACTOR)
    return Balance(sizes, mean if centred else None)


def _against_median(values: NDArray[np.float32]) -> NDArray[np.float32]:
    return values / np.float32(np.median(values) + 1e-30)

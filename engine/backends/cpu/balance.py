"""Evens out a matrix before it is quantised, from a sample of its rows and with no sample text."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

SAMPLE_ROWS = 256  # enough to know a column's size within a few per cent
_LEAST_MEAN_SHARE = 0.05  # of the squares; a smaller mean is not worth its product with every token


class Balance(NamedTuple):
    """The matrix is (what is quantised) x sizes + mean."""

    sizes: NDArray[np.float32]
    mean: NDArray[np.float32] | None


def balance(rows: NDArray[np.float32]) -> Balance:
    """The rows of an embedding have much in common, which would use up levels and tell no row from another.

    A column of small weights tends to meet large inputs, and would lose most to a scale shared with larger columns.
    So each is divided by its typical size against the rest of its row, and the inputs are multiplied by that.
    """
    mean, squares = rows.mean(axis=0), rows**2
    centred = len(rows) >= SAMPLE_ROWS and (mean**2).mean() > _LEAST_MEAN_SHARE * squares.mean()
    if centred:
        squares = (rows - mean) ** 2
    shares = squares / (squares.mean(axis=1, keepdims=True) + 1e-30)
    return Balance(np.sqrt(shares.mean(axis=0)).clip(1 / 16, 16), mean if centred else None)

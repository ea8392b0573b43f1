"""Tests that rescaling a matrix's columns before quantisation lowers the error of its products."""

import numpy as np

from engine.backends.cpu.balance import SAMPLE_ROWS, balance

COLUMNS = 32
OUTLIER_COLUMN = 5


def weights_and_inputs():
    """One input is 30 times as large as the others."""
    random = np.random.default_rng(0)
    weights, inputs = random.normal(size=(2, SAMPLE_ROWS, COLUMNS)).astype(np.float32)
    inputs[:, OUTLIER_COLUMN] *= 30
    return weights, inputs


def product_error(weights, inputs, column_scales):
    """Models the median row's error. After a Hadamard transform, rounding noise is proportional to a row's size."""
    row_noise = ((weights / column_scales) ** 2).mean(axis=1)
    return np.median(row_noise) * ((inputs * column_scales) ** 2).sum(axis=1).mean()


def error_reduction(weights, inputs, norm_gain=None):
    return product_error(weights, inputs, 1) / product_error(weights, inputs, balance(weights, norm_gain).column_scales)


def test_a_large_input_that_meets_small_weights_loses_less():
    weights, inputs = weights_and_inputs()
    weights[:, OUTLIER_COLUMN] /= 5
    assert error_reduction(weights, inputs) > 5


def test_a_large_input_that_meets_a_few_large_weights_does_not_spoil_the_other_rows():
    weights, inputs = weights_and_inputs()
    weights[:20, OUTLIER_COLUMN] = 40
    assert error_reduction(weights, inputs) > 0.8


def test_an_input_that_a_norm_makes_large_loses_less():
    norm_gain = np.full(COLUMNS, 0.1, np.float32)
    norm_gain[OUTLIER_COLUMN] = -0.5
    assert error_reduction(*weights_and_inputs(), norm_gain) > 4


def test_a_zero_matrix_gets_nonzero_column_scales():
    column_scales, _ = balance(np.zeros((4, COLUMNS), np.float32), np.zeros(COLUMNS, np.float32))
    assert column_scales.dtype == np.float32 and np.isfinite(1 / column_scales).all()

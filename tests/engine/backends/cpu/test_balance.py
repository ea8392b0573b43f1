"""Evening out a matrix before it is quantised, judged by the error of its products."""

import numpy as np

from engine.backends.cpu.balance import SAMPLE_ROWS, balance

COLUMNS, LOUD = 32, 5


def weights_and_inputs():
    """One input is 30 times as large as the others."""
    random = np.random.default_rng(0)
    weights, inputs = random.normal(size=(2, SAMPLE_ROWS, COLUMNS)).astype(np.float32)
    inputs[:, LOUD] *= 30
    return weights, inputs


def error(weights, inputs, sizes):
    """Of the median row. After a Hadamard transform, rounding adds noise to each weight in step with its row's size."""
    steps = ((weights / sizes) ** 2).mean(axis=1)
    return np.median(steps) * ((inputs * sizes) ** 2).sum(axis=1).mean()


def gain_over_plain(weights, inputs, norm_gain=None):
    return error(weights, inputs, 1) / error(weights, inputs, balance(weights, norm_gain).sizes)


def test_a_large_input_that_meets_small_weights_loses_less():
    weights, inputs = weights_and_inputs()
    weights[:, LOUD] /= 5
    assert gain_over_plain(weights, inputs) > 5


def test_a_large_input_that_meets_a_few_large_weights_does_not_spoil_the_other_rows():
    weights, inputs = weights_and_inputs()
    weights[:20, LOUD] = 40
    assert gain_over_plain(weights, inputs) > 0.8


def test_an_input_that_a_norm_makes_large_loses_less():
    norm_gain = np.full(COLUMNS, 0.1, np.float32)
    norm_gain[LOUD] = -0.5
    assert gain_over_plain(*weights_and_inputs(), norm_gain) > 4


def test_zeros_give_sizes_that_can_be_divided_by():
    sizes, _ = balance(np.zeros((4, COLUMNS), np.float32), np.zeros(COLUMNS, np.float32))
    assert sizes.dtype == np.float32 and np.isfinite(1 / sizes).all()

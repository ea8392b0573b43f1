"""The decisions about noisy numbers, on simulated timings."""

import json
import random
from collections import Counter

import pytest

from checks.steps.measure.intervals import t_quantile
from checks.steps.measure.numbers import read_numbers
from checks.steps.measure.policy import MeasurementPolicy
from checks.steps.measure.rounds import run_rounds


# These are from the printed tables of Student's t distribution, for two tails.
@pytest.mark.parametrize(
    ("degrees_of_freedom", "error_rate", "expected"),
    [(1, 0.05, 12.706), (2, 0.05, 4.303), (3, 0.01, 5.841), (4, 0.001, 8.610), (9, 0.005, 3.690), (30, 0.05, 2.042)],
)
def test_quantiles_equal_the_tables(degrees_of_freedom, error_rate, expected):
    assert t_quantile(degrees_of_freedom, error_rate) == pytest.approx(expected, abs=0.001)


def statuses(slowdown, noise, trials, drift=0.0):
    """Each run is a little slower than the one before by `drift`, and one in ten is disturbed by another program."""
    policy = MeasurementPolicy(run="true", tolerance="5%", better="lower")
    counts = Counter()
    for seed in range(trials):
        generator = random.Random(seed)
        runs = []

        def timing(factor, generator=generator, runs=runs):
            runs.append(factor)
            disturbance = 1 + 3 * noise * (generator.random() < 0.1)
            return {"seconds": factor * generator.lognormvariate(0, noise) * disturbance * (1 + drift * len(runs))}

        (row,) = run_rounds("speed", policy, lambda: timing(1), lambda: timing(slowdown), None).rows
        counts[row.status] += 1
    return counts


def test_no_change_raises_no_alarm_on_a_noisy_machine_that_drifts():
    assert statuses(1, noise=0.08, trials=60, drift=0.01)["worse"] == 0


def test_a_slowdown_of_15_percent_is_found():
    assert statuses(1.15, noise=0.04, trials=30) == {"worse": 30}


def test_a_move_of_about_the_tolerance_is_no_clear_change():
    assert statuses(1.05, noise=0.1, trials=10)["unclear"] >= 8


def test_pytest_benchmarks_file_gives_the_median_of_each_benchmark():
    benchmark = {"fullname": "test_a.py::test_sort", "stats": {"median": 0.25, "mean": 0.3}}
    assert read_numbers(json.dumps({"machine_info": {}, "benchmarks": [benchmark]})) == {"test_a.py::test_sort": 0.25}


def test_a_slow_measurement_still_gets_enough_rounds_to_find_a_large_slowdown():
    policy = MeasurementPolicy(run="true", tolerance="5%", better="lower").model_copy(update={"seconds": 0})
    noise = random.Random(0).uniform
    rounds = run_rounds("speed", policy, lambda: {"s": noise(0.9, 1.1)}, lambda: {"s": noise(2.7, 3.3)}, None)
    assert (rounds.count, rounds.rows[0].status) == (4, "worse")

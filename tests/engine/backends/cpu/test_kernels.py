"""Tests the packing, GEMM and sampling kernels on ragged shapes, against NumPy in float64."""

from array import array
from contextlib import closing

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine.backends.cpu.abi import structs
from tests.engine.backends.cpu.harness import (
    SILU,
    WEIGHT_ERROR,
    OpRunner,
    address,
    normal,
    quick,
    rms,
    run_linear,
)

FLOAT_FORMATS = ("float32", "float16", "bfloat16")
QUANTIZED_FORMATS = ("wint8", "wint6", "wint4")
# The relative root-mean-square error of an input, once it is encoded for each format.
INPUT_ERROR = {"float32": 2e-6, "float16": 2e-6, "bfloat16": 2**-8, "wint8": 0.01, "wint6": 0.01, "wint4": 0.01}


def pack_and_unpack(storage, weights):
    """Packs the weights, and reads them back with the embedding lookup."""
    out = np.full(weights.shape, np.nan, np.float32)
    with closing(OpRunner()) as runner:
        runner.add_op(structs.Embed(address(out), runner.pack(storage, weights), 0, 1))
        runner.step((0, len(weights)))
    return out


@pytest.mark.parametrize("source", FLOAT_FORMATS)
@pytest.mark.parametrize("storage", WEIGHT_ERROR)
def test_packing_keeps_each_weight_to_its_formats_precision(kernels, storage, source):
    weights = normal(np.random.default_rng(0), 77, 203).astype(source)
    stored, exact = pack_and_unpack(storage, weights), weights.astype(np.float32)
    if storage in FLOAT_FORMATS:
        assert np.array_equal(stored, exact.astype(storage).astype(np.float32))
    assert rms(stored - exact) <= WEIGHT_ERROR[storage] * rms(exact)


@pytest.mark.parametrize("storage", ["float16", "bfloat16"])
def test_every_finite_sixteen_bit_value_survives_packing(kernels, storage):
    values = np.arange(2**16, dtype=np.uint16).view(storage).astype(np.float32).reshape(256, 256)
    values[~np.isfinite(values)] = 0
    assert np.array_equal(pack_and_unpack(storage, values.astype(storage)), values)


@pytest.mark.parametrize("storage", WEIGHT_ERROR)
@quick
@given(
    tokens=st.integers(1, 40),
    rows=st.integers(1, 70),
    columns=st.integers(1, 150) | st.integers(151, 600),
    extras=st.sets(st.sampled_from(["gated", "norm", "bias", "residual"])),
)
def test_linear_matches_numpy(kernels, storage, tokens, rows, columns, extras):
    random = np.random.default_rng([tokens, rows, columns])
    parts = [normal(random, rows, columns) / np.float32(columns**0.5) for _ in range(1 + ("gated" in extras))]
    x = normal(random, tokens, columns)
    gain = normal(random, columns) if "norm" in extras else None
    bias = normal(random, len(parts), rows) if "bias" in extras else None
    residual = normal(random, tokens, rows) if "residual" in extras else None
    found = run_linear(storage, x, parts, gain, bias, residual, eps=0 if gain is None else 0.1)

    inputs = x.astype(np.float64) if gain is None else x / np.sqrt(rms(x, 1) ** 2 + 0.1) * gain
    products = np.stack([inputs @ pack_and_unpack(storage, part).T for part in parts])
    products += 0 if bias is None else bias[:, None]
    expected = products[0] / (1 + np.exp(-products[0])) * products[1] if parts[1:] else products[0]
    expected += 0 if residual is None else residual
    scale = (1 + rms(inputs)) * (1 + (np.abs(products).sum(axis=0) if parts[1:] else 0))
    assert np.abs((found - expected) / scale).max() < 4 * INPUT_ERROR[storage]


@pytest.mark.parametrize("storage", WEIGHT_ERROR)
@pytest.mark.parametrize("gated", [False, True])
def test_a_gemm_is_batch_invariant(kernels, storage, gated):
    """The sizes make one token use several streams, and the batch use several tile groups and expanded blocks."""
    random = np.random.default_rng(1)
    parts = [normal(random, 1131, 700) / 30 for _ in range(1 + gated)]
    x = normal(random, 401, 700)
    batched = run_linear(storage, x, parts)
    for tokens, threads in (
        (slice(0, 1), 1),
        (slice(400, 401), 2),
        (slice(7, 24), 2),
        (slice(30, 34), 2),
        (slice(40, 46), 2),
    ):
        assert np.array_equal(run_linear(storage, x[tokens].copy(), parts, threads=threads), batched[tokens])


@pytest.mark.parametrize("columns", [64, 128, 192, 256, 320])
@pytest.mark.parametrize("storage", QUANTIZED_FORMATS)
def test_an_outlier_among_the_inputs_costs_no_precision(kernels, storage, columns):
    """Each token has its outlier in another column, so that the rotation must spread every column of a block."""
    random = np.random.default_rng(columns)
    weights = normal(random, 40, columns)
    x = normal(random, columns, columns) + 100 * np.eye(columns, dtype=np.float32)
    stored = pack_and_unpack(storage, weights)
    assert rms(stored - weights) <= WEIGHT_ERROR[storage] * rms(weights)
    expected = x.astype(np.float64) @ stored.T
    assert rms(run_linear(storage, x, [weights]) - expected) < INPUT_ERROR[storage] * rms(expected)


@pytest.mark.parametrize("storage", QUANTIZED_FORMATS)
def test_integer_sums_do_not_overflow_when_every_code_is_extreme(kernels, storage):
    """The Hadamard transform turns one value among zeros into a block whose values all have the largest magnitude."""
    spikes = np.concatenate([np.eye(64, dtype=np.float32), -np.eye(64, dtype=np.float32), np.zeros((1, 64), "f")])
    stored = pack_and_unpack(storage, spikes)
    assert rms(stored - spikes) <= WEIGHT_ERROR[storage] * rms(spikes) and not stored[-1].any()
    assert np.allclose(run_linear(storage, spikes, [spikes]), spikes @ stored.T, atol=2e-3)


@pytest.mark.parametrize("size", [1, 3e-6], ids=["normal scales", "subnormal scales"])
@pytest.mark.parametrize("storage", QUANTIZED_FORMATS)
def test_integer_sums_do_not_overflow_when_inputs_are_parallel_to_weights(kernels, storage, size):
    """After the transform, these rows have anything from one large value to many, in pairs and apart."""
    random = np.random.default_rng(3)
    hadamard = np.array([[(-1) ** (i & j).bit_count() for j in range(64)] for i in range(64)], np.float32)
    kept = random.random((400, 64)) < random.random((400, 1)) ** 2
    kept[::2, 1::2], kept[:, :2] = kept[::2, ::2], True
    transformed = np.where(random.random((400, 1)) < 0.5, normal(random, 400, 64), 1) * kept
    rows = (transformed @ hadamard / 64).astype(np.float32)
    x, stored = np.concatenate([rows, -rows]), pack_and_unpack(storage, rows * np.float32(size))
    error = run_linear(storage, x, [rows * np.float32(size)]) - x @ stored.T
    assert (np.abs(error) <= 2 * INPUT_ERROR[storage] * 64 * rms(x, 1) * rms(stored, 1).T).all()


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("storage", QUANTIZED_FORMATS)
def test_a_large_mean_row_costs_no_precision(kernels, storage, gated):
    random = np.random.default_rng(4)
    centred = normal(random, 45, 99) / 10
    mean = normal(random, 99)
    x = normal(random, 7, 99)
    out, stored = np.empty((7, 45), np.float32), np.empty((45, 99), np.float32)
    with closing(OpRunner()) as runner:
        runner.library.engine_unpack(runner.pack(storage, centred + mean, mean=mean), address(stored))
        parts = [centred + mean] * (2 if gated else 1)
        matrix, activation = runner.pack(storage, *parts, mean=mean), SILU if gated else structs.Activation()
        runner.add_op(structs.Linear(address(out), address(x), matrix=matrix, activation=activation))
        runner.step((0, 7))
    assert rms(stored - mean - centred) <= WEIGHT_ERROR[storage] * rms(centred)
    product = x.astype(np.float64) @ stored.T
    expected = product**2 / (1 + np.exp(-product)) if gated else product
    assert np.abs((out - expected) / (1 + gated * 2 * np.abs(product))).max() < 4 * INPUT_ERROR[storage]


@pytest.mark.parametrize("logits", [[np.nan] * 5, [-np.inf] * 5, [0, np.inf, np.nan], [np.nan, 1, 2], [3e38, -3e38]])
@pytest.mark.parametrize("temperature", [0, 1e-5, 1])
def test_logits_that_are_not_finite_still_give_a_token_of_the_vocabulary(kernels, logits, temperature):
    logits, tokens = np.array(logits, np.float32), array("i", [0])
    request = structs.SampleRequest(
        tokens.buffer_info()[0], length=1, top_k=2, top_p=0.5, repetition_penalty=2, token=-1
    )
    request.temperature, request.uniform = temperature, 0.5
    with closing(OpRunner()) as runner:
        runner.add_op(structs.Sample(address(logits), len(logits)))
        _, (token,) = runner.run(sample_requests=[request])
    assert 0 <= token < len(logits)


def test_more_threads_than_cores_finish_every_task_of_thousands_of_parallel_loops(kernels):
    random = np.random.default_rng(2)
    weights, x = normal(random, 200, 8), normal(random, 9, 8)
    expected, out = run_linear("float32", x, [weights], threads=1), np.empty((9, 200), np.float32)
    with closing(OpRunner(7)) as runner:
        runner.add_op(structs.Linear(address(out), address(x), matrix=runner.pack("float32", weights)))
        for _ in range(1000):
            out.fill(np.nan)
            runner.step((0, 9))
            assert np.array_equal(out, expected)

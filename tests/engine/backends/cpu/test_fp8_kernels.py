"""The kernels for FP8 weights, against ml_dtypes' float8 and NumPy in float64."""

from contextlib import closing

import ml_dtypes
import numpy as np
import pytest

from engine.backends.cpu.abi import STORAGE, structs
from engine.backends.cpu.packing import pack_fp8_rows
from engine.program.weights import QuantizedRows
from tests.engine.backends.cpu.harness import SILU, OpRunner, address, normal

GROUP_SIZE = 64
NAN_CODES = [0x7F, 0xFF]
FINITE_CODES = np.delete(np.arange(256, dtype=np.uint8), NAN_CODES)


def random_rows(random, rows, columns):
    scales = 2 ** random.uniform(-14, -10, (rows, -(-columns // GROUP_SIZE)))
    return QuantizedRows(random.choice(FINITE_CODES, (rows, columns)), scales.astype(np.float32))


def dequantize(rows):
    scales = np.repeat(rows.scales, GROUP_SIZE, axis=1)[:, : rows.codes.shape[1]]
    return rows.codes.view(ml_dtypes.float8_e4m3fn).astype(np.float32) * scales


def pack(runner, *parts):
    rows, columns = parts[0].codes.shape
    packed = structs.PackedMatrix(storage=STORAGE["fp8"], rows=rows, columns=columns, gated=len(parts) == 2)
    runner.allocate_exactly(packed)
    for is_up, part in enumerate(parts):
        pack_fp8_rows(runner, packed, [part], 0, is_up=is_up)
    return packed


def multiply(x, *parts, threads=2):
    out = np.full((len(x), len(parts[0].codes)), np.nan, np.float32)
    with closing(OpRunner(threads)) as runner:
        activation = SILU if len(parts) == 2 else structs.Activation()
        runner.add_op(structs.Linear(address(out), address(x), matrix=pack(runner, *parts), activation=activation))
        runner.step((0, len(x)))
    return out


def bfloat16_inputs(random, tokens, columns):
    """Returns inputs that a CPU with a bfloat16 dot product does not round."""
    return normal(random, tokens, columns).astype(ml_dtypes.bfloat16).astype(np.float32)


def test_packing_keeps_every_weight(kernels):
    rows = random_rows(np.random.default_rng(0), 37, 331)
    found = np.empty(rows.codes.shape, np.float32)
    with closing(OpRunner()) as runner:
        runner.library.engine_unpack(pack(runner, rows), address(found))
    assert np.array_equal(found, dequantize(rows))


@pytest.mark.parametrize("input_size", [2.0**-50, 1, 2.0**50])
@pytest.mark.parametrize("tokens", [4, 68], ids=["packed", "expanded"])
def test_gemm_multiplies_by_the_exact_value_of_every_code(kernels, tokens, input_size):
    """Each token picks out one column, and each column holds all codes, including the subnormal ones."""
    codes = np.stack([np.roll(FINITE_CODES, column) for column in range(tokens)], axis=1)
    rows = random_rows(np.random.default_rng(0), *codes.shape)._replace(codes=codes)
    x = np.eye(tokens, dtype=np.float32) * np.float32(input_size)
    assert np.array_equal(multiply(x, rows), dequantize(rows).T * np.float32(input_size))


@pytest.mark.parametrize(("rows", "columns"), [(43, 768), (530, 139), (1, 1)])
def test_gemm_is_right_and_batch_invariant(kernels, rows, columns):
    random = np.random.default_rng(0)
    gate, up = random_rows(random, rows, columns), random_rows(random, rows, columns)
    x = bfloat16_inputs(random, 75, columns)
    gates, ups = (x.astype(np.float64) @ dequantize(part).T for part in (gate, up))

    batched = multiply(x, gate)
    np.testing.assert_allclose(batched, gates, atol=1e-5)
    np.testing.assert_allclose(multiply(x, gate, up), gates / (1 + np.exp(-gates)) * ups, atol=1e-4)
    for tokens in *range(1, 10), 17:
        assert np.array_equal(multiply(x[7 : 7 + tokens].copy(), gate, threads=1), batched[7 : 7 + tokens])


@pytest.mark.parametrize("code", NAN_CODES)
def test_a_nan_code_reaches_the_outputs_of_its_row_alone(kernels, code):
    random = np.random.default_rng(0)
    rows = random_rows(random, 20, 130)
    rows.codes[5, 77] = code
    is_nan = np.isnan(multiply(normal(random, 1, 130), rows))
    assert np.flatnonzero(is_nan).tolist() == [5]

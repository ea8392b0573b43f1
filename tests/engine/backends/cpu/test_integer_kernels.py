"""The kernels for stored integers, on random blocks of every GGUF type, against the `gguf` package's dequantisation."""

from contextlib import closing

import gguf
import numpy as np
import pytest

from engine.backends.cpu.abi import STORAGE, structs
from engine.backends.cpu.packing import integer_format_struct, pack_integer_rows
from engine.program.weights import IntegerFormat, IntegerRows
from engine.weights.gguf.blocks import BLOCK_TYPES
from engine.weights.integer_weight import dequantize
from tests.engine.backends.cpu.harness import SILU, OpRunner, address, normal
from tests.engine.weights.gguf_files import random_blocks

each_type = pytest.mark.parametrize("kind", BLOCK_TYPES, ids=lambda kind: kind.name)


def pack(runner, integers, *parts):
    rows, columns = parts[0].codes.shape
    packed = structs.PackedMatrix(storage=STORAGE["integer"], rows=rows, columns=columns, gated=len(parts) == 2)
    packed.integers = integer_format_struct(integers)
    runner.allocate_exactly(packed)
    for is_up, part in enumerate(parts):
        pack_integer_rows(runner, packed, [part], 0, is_up=is_up)
    return packed


def multiply(integers, x, *parts, threads=2):
    out = np.full((len(x), len(parts[0].codes)), np.nan, np.float32)
    with closing(OpRunner(threads)) as runner:
        activation = SILU if len(parts) == 2 else structs.Activation()
        matrix = pack(runner, integers, *parts)
        runner.add_op(structs.Linear(address(out), address(x), matrix=matrix, activation=activation))
        runner.step((0, len(x)))
    return out


def byte_inputs(random, tokens, columns):
    """Returns inputs that eight bits hold exactly, because each 32 of them are integers that reach 127."""
    x = random.integers(-127, 128, (tokens, columns)).astype(np.float32)
    x[:, ::32] = 127
    return x / 128


@each_type
def test_packing_keeps_every_weight(kernels, kind):
    blocks, block_type = random_blocks(kind, 37, 512), BLOCK_TYPES[kind]
    expected, rows = gguf.dequantize(blocks, kind), block_type.unpack(blocks)
    found = np.empty_like(expected)
    with closing(OpRunner()) as runner:
        runner.library.engine_unpack(pack(runner, block_type.integers, rows), address(found))
    np.testing.assert_allclose(dequantize(block_type.integers, rows), expected, rtol=0, atol=1e-7)
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-7)


@each_type
def test_products_are_right_and_batch_invariant(kernels, kind):
    block_type = BLOCK_TYPES[kind]
    blocks = random_blocks(kind, 2 * 43, 768)
    gate, up = (block_type.unpack(half) for half in np.split(blocks, 2))
    x = byte_inputs(np.random.default_rng(0), 29, 768)
    gates, ups = np.split(x.astype(np.float64) @ gguf.dequantize(blocks, kind).T, 2, axis=1)

    batched = multiply(block_type.integers, x, gate)
    np.testing.assert_allclose(batched, gates, atol=1e-4)
    np.testing.assert_allclose(
        multiply(block_type.integers, x, gate, up), gates / (1 + np.exp(-gates)) * ups, atol=1e-3
    )
    for tokens in np.s_[7:8], np.s_[3:6]:
        assert np.array_equal(multiply(block_type.integers, x[tokens].copy(), gate, threads=1), batched[tokens])


@pytest.mark.parametrize("bits", [4, 5, 8])
@pytest.mark.parametrize("tokens", [1, 2])
def test_the_largest_codes_and_inputs_overflow_nothing(kernels, bits, tokens):
    rows = IntegerRows(np.full((3, 64), 2**bits - 1, np.uint8), np.ones((3, 1), np.float32))
    found = multiply(IntegerFormat(bits, 64, "float32", zero_point=0), np.ones((tokens, 64), np.float32), rows)
    np.testing.assert_allclose(found, 64 * (2**bits - 1), rtol=1e-6)


def test_a_row_may_end_within_a_block_and_within_a_group(kernels):
    random, integers = np.random.default_rng(0), IntegerFormat(4, 64, "float32", zero_point=None)
    codes, zero_points = (random.integers(16, size=(19, width), dtype=np.uint8) for width in (139, 3))
    scales, x = normal(random, 19, 3), byte_inputs(random, 400, 139)
    weights = (codes - np.repeat(zero_points, 64, axis=1)[:, :139].astype(float)) * np.repeat(scales, 64, axis=1)[
        :, :139
    ]
    np.testing.assert_allclose(multiply(integers, x, IntegerRows(codes, scales, zero_points)), x @ weights.T, atol=1e-3)

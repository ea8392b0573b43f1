"""Unpacks the blocks of GGUF's quantised types into codes and scales, without changing any value.

A row of a matrix is a sequence of blocks, each with the fields of one NumPy record type below. The `gguf` package can
only turn blocks into floats, and importing it would add 30 ms to every start.
"""

from collections.abc import Callable
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from engine.program.weights import ARRAY_TYPES, IntegerFormat, IntegerRows

Blocks = NDArray[Any]  # records, as [rows, blocks in a row]


class TensorType(IntEnum):
    """The types that the engine reads, with GGUF's names and numbers."""

    F32 = 0
    F16 = 1
    BF16 = 30
    Q4_0 = 2
    Q4_1 = 3
    Q5_0 = 6
    Q5_1 = 7
    Q8_0 = 8
    Q2_K = 10
    Q3_K = 11
    Q4_K = 12
    Q5_K = 13
    Q6_K = 14
    IQ4_NL = 20
    IQ4_XS = 23


FLOAT_TYPES = {TensorType.F32: "float32", TensorType.F16: "float16", TensorType.BF16: "bfloat16"}


class BlockType(NamedTuple):
    integers: IntegerFormat
    fields: list[tuple[Any, ...]]
    unpack_blocks: Callable[[Blocks], IntegerRows]

    def unpack(self, row_bytes: NDArray[np.uint8]) -> IntegerRows:
        unpacked = self.unpack_blocks(row_bytes.view(np.dtype(self.fields)))
        fields: list[Any] = [None if field is None else field.reshape(len(row_bytes), -1) for field in unpacked]
        return IntegerRows(*fields)


def _bit_fields(packed: NDArray[np.uint8], width: int, run_length: int) -> NDArray[np.uint8]:
    """Splits each block's bytes into fields of `width` bits.

    GGUF takes the lowest field of each byte in a run of bytes, then the next field of each of those bytes, and so on.
    """
    runs = packed.reshape(*packed.shape[:2], -1, 1, run_length)
    shifts = np.arange(0, 8, width, dtype=np.uint8)[:, None]
    fields: NDArray[np.uint8] = (runs >> shifts) & np.uint8(2**width - 1)
    return fields.reshape(*packed.shape[:2], -1)


def _floats(blocks: Blocks, field: str) -> NDArray[np.float32]:
    return np.asarray(blocks[field], np.float32)


def _unpack_simple(blocks: Blocks) -> IntegerRows:
    """Q4_0, Q4_1, Q5_0 and Q5_1 differ in whether they have a fifth bit, and an offset that is added to each weight."""
    names = blocks.dtype.names or ()
    codes = _bit_fields(blocks["low"], 4, 16)
    if "high" in names:
        codes |= _bit_fields(blocks["high"], 1, 1) << 4
    return IntegerRows(
        codes, _floats(blocks, "scale"), minimums=-_floats(blocks, "offset") if "offset" in names else None
    )


def _unpack_q8_0(blocks: Blocks) -> IntegerRows:
    return IntegerRows(blocks["signed"] ^ np.uint8(128), _floats(blocks, "scale"))


def _k_quant_rows(
    blocks: Blocks, codes: NDArray[Any], sub_scales: NDArray[Any], sub_minimums: NDArray[Any] | None = None
) -> IntegerRows:
    rows = IntegerRows(codes, _floats(blocks, "scale"), sub_scales=sub_scales.astype(np.int8))
    if sub_minimums is None:
        return rows
    return rows._replace(minimums=_floats(blocks, "minimum"), sub_minimums=sub_minimums.astype(np.int8))


def _unpack_q2_k(blocks: Blocks) -> IntegerRows:
    return _k_quant_rows(blocks, _bit_fields(blocks["low"], 2, 32), blocks["factors"] & 15, blocks["factors"] >> 4)


def _unpack_q3_k(blocks: Blocks) -> IntegerRows:
    codes = _bit_fields(blocks["low"], 2, 32) | _bit_fields(blocks["high"], 1, 32) << 2
    factors = _bit_fields(blocks["low_factors"], 4, 8) | _bit_fields(blocks["high_factors"], 2, 4) << 4
    return _k_quant_rows(blocks, codes, factors.astype(np.int8) - 32)


def _unpack_q4_k_or_q5_k(blocks: Blocks) -> IntegerRows:
    """The eight sub-scales and sub-minimums have six bits each. The first four of each fill the low bits of a byte.

    The last four take their low bits from the nibbles of `last`, and their two high bits from the top of those bytes.
    """
    codes = _bit_fields(blocks["low"], 4, 32)
    if "high" in (blocks.dtype.names or ()):
        codes |= _bit_fields(blocks["high"], 1, 32) << 4

    def six_bit_factors(first: NDArray[np.uint8], last_low_bits: NDArray[np.uint8]) -> NDArray[Any]:
        return np.concatenate([first & 63, last_low_bits | first >> 6 << 4], axis=-1)

    sub_scales = six_bit_factors(blocks["first_scales"], blocks["last"] & 15)
    sub_minimums = six_bit_factors(blocks["first_minimums"], blocks["last"] >> 4)
    return _k_quant_rows(blocks, codes, sub_scales, sub_minimums)


def _unpack_q6_k(blocks: Blocks) -> IntegerRows:
    codes = _bit_fields(blocks["low"], 4, 64) | _bit_fields(blocks["high"], 2, 32) << 4
    return _k_quant_rows(blocks, codes, blocks["factors"].view(np.int8))


def _unpack_iq4_xs(blocks: Blocks) -> IntegerRows:
    factors = _bit_fields(blocks["low_factors"], 4, 1) | _bit_fields(blocks["high_factors"], 2, 1) << 4
    return _k_quant_rows(blocks, _bit_fields(blocks["low"], 4, 16), factors.astype(np.int8) - 32)


def _bytes(name: str, count: int) -> tuple[Any, ...]:
    return name, np.uint8, (count,)


def _format(bits: int, group_size: int, *, symmetric: bool, sub_group_size: int = 0) -> IntegerFormat:
    """A symmetric type subtracts half of the codes' range, and the others subtract a minimum."""
    zero_point = 2 ** (bits - 1) if symmetric else 0
    return IntegerFormat(bits, group_size, "float16", zero_point, not symmetric, sub_group_size)


_SCALE, _OFFSET, _MINIMUM = ("scale", "<f2"), ("offset", "<f2"), ("minimum", "<f2")
_SIX_BIT_FACTORS = [_bytes("first_scales", 4), _bytes("first_minimums", 4), _bytes("last", 4)]
# The sixteen levels of the IQ4 types are not evenly spaced.
_IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_IQ4_FORMAT = IntegerFormat(4, 32, "float16", 128, levels=bytes(128 + level for level in _IQ4_LEVELS))

BLOCK_TYPES = {
    TensorType.Q4_0: BlockType(_format(4, 32, symmetric=True), [_SCALE, _bytes("low", 16)], _unpack_simple),
    TensorType.Q4_1: BlockType(_format(4, 32, symmetric=False), [_SCALE, _OFFSET, _bytes("low", 16)], _unpack_simple),
    TensorType.Q5_0: BlockType(
        _format(5, 32, symmetric=True), [_SCALE, _bytes("high", 4), _bytes("low", 16)], _unpack_simple
    ),
    TensorType.Q5_1: BlockType(
        _format(5, 32, symmetric=False), [_SCALE, _OFFSET, _bytes("high", 4), _bytes("low", 16)], _unpack_simple
    ),
    TensorType.Q8_0: BlockType(_format(8, 32, symmetric=True), [_SCALE, _bytes("signed", 32)], _unpack_q8_0),
    TensorType.Q2_K: BlockType(
        _format(2, 256, symmetric=False, sub_group_size=16),
        [_bytes("factors", 16), _bytes("low", 64), _SCALE, _MINIMUM],
        _unpack_q2_k,
    ),
    TensorType.Q3_K: BlockType(
        _format(3, 256, symmetric=True, sub_group_size=16),
        [_bytes("high", 32), _bytes("low", 64), _bytes("low_factors", 8), _bytes("high_factors", 4), _SCALE],
        _unpack_q3_k,
    ),
    TensorType.Q4_K: BlockType(
        _format(4, 256, symmetric=False, sub_group_size=32),
        [_SCALE, _MINIMUM, *_SIX_BIT_FACTORS, _bytes("low", 128)],
        _unpack_q4_k_or_q5_k,
    ),
    TensorType.Q5_K: BlockType(
        _format(5, 256, symmetric=False, sub_group_size=32),
        [_SCALE, _MINIMUM, *_SIX_BIT_FACTORS, _bytes("high", 32), _bytes("low", 128)],
        _unpack_q4_k_or_q5_k,
    ),
    TensorType.Q6_K: BlockType(
        _format(6, 256, symmetric=True, sub_group_size=16),
        [_bytes("low", 128), _bytes("high", 64), _bytes("factors", 16), _SCALE],
        _unpack_q6_k,
    ),
    TensorType.IQ4_NL: BlockType(_IQ4_FORMAT, [_SCALE, _bytes("low", 16)], _unpack_simple),
    TensorType.IQ4_XS: BlockType(
        _IQ4_FORMAT._replace(group_size=256, sub_group_size=32),
        [_SCALE, _bytes("high_factors", 2), _bytes("low_factors", 4), _bytes("low", 128)],
        _unpack_iq4_xs,
    ),
}


def block_size(kind: TensorType) -> tuple[int, int]:
    """Returns the number of weights in a block, and its size in bytes. A float counts as a block of one weight."""
    if kind in FLOAT_TYPES:
        return 1, ARRAY_TYPES[FLOAT_TYPES[kind]].itemsize
    block_type = BLOCK_TYPES[kind]
    return block_type.integers.group_size, np.dtype(block_type.fields).itemsize

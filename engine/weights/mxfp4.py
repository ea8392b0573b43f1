"""MXFP4, as gpt-oss stores its experts. `NAME_blocks` has 4-bit floats, and `NAME_scales` an exponent for each 32."""

import math
from dataclasses import dataclass

import numpy as np

from engine.program.weights import INTEGER, IntegerFormat, IntegerRows, StoredFormat
from engine.weights.integer_weight import IntegerWeight, unpack_words
from engine.weights.stored import CheckpointTensors

_GROUP_SIZE = 32
_EXPONENT_BIAS = 127 + 1  # the format's own, and one more because _LEVELS are twice the values
# The sixteen values of an e2m1 float are these levels, less the zero point, and halved.
_ZERO_POINT = 12
_LEVELS = bytes(_ZERO_POINT + sign * size for sign in (1, -1) for size in (0, 1, 2, 3, 4, 6, 8, 12))
# A power of two loses nothing as a bfloat16.
_FORMAT = IntegerFormat(4, _GROUP_SIZE, "bfloat16", _ZERO_POINT, levels=_LEVELS)


@dataclass(frozen=True)
class Mxfp4:
    narrowest_format = StoredFormat(INTEGER, integers=_FORMAT)

    def combine(self, tensors: CheckpointTensors) -> dict[str, "Mxfp4Weight"]:
        return {name: Mxfp4Weight(tensors, name) for name in tensors.modules_with("_blocks")}


class Mxfp4Weight(IntegerWeight):
    """A stack of matrices, as [experts, outputs, inputs]."""

    def __init__(self, tensors: CheckpointTensors, name: str) -> None:
        exponents = tensors.take(f"{name}_scales", ["U8"], (None, None, None))
        blocks = tensors.take(f"{name}_blocks", ["U8"], (*exponents.shape, _GROUP_SIZE // 2))
        *stack_shape, num_groups = exponents.shape
        self._exponents = exponents.reshaped(math.prod(stack_shape), num_groups)
        self._blocks = blocks.reshaped(math.prod(stack_shape), num_groups * _GROUP_SIZE // 2)
        super().__init__(blocks.path, (*stack_shape, num_groups * _GROUP_SIZE), _FORMAT)

    def unpack_rows(self, rows: range) -> IntegerRows:
        scales = np.ldexp(np.float32(1), self._exponents.read_rows(rows).astype(np.int32) - _EXPONENT_BIAS)
        return IntegerRows(unpack_words(self._blocks.read_rows(rows), 4), scales)

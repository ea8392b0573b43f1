"""GPTQ checkpoints. A module has these tensors, where each int32 holds several codes from its lowest bits up:

qweight  [inputs / codes in a word, outputs]
qzeros   [groups, outputs / codes in a word]
scales   [groups, outputs]
g_idx    [inputs], each input's group. With `desc_act`, a group's inputs are not neighbours.
"""

import math
from dataclasses import dataclass

import numpy as np

from engine.config import JsonConfig
from engine.config.errors import check_choice
from engine.program.weights import INTEGER, IntegerFormat, IntegerRows, StoredFormat, widen
from engine.weights.integer_weight import IntegerWeight, column_order_of, in_column_order, unpack_words
from engine.weights.safetensors_files import FLOAT_DTYPES
from engine.weights.stored import CheckpointTensors

# What must be added to a stored zero point, by the name of the checkpoint's format.
_ZERO_POINT_OFFSETS = {"gptq": 1, "gptq_v2": 0}


@dataclass(frozen=True)
class Gptq:
    bits: int
    group_size: int | None  # None for one group in each row
    zero_point_offset: int

    @property
    def narrowest_format(self) -> StoredFormat:
        return StoredFormat(INTEGER, integers=IntegerFormat(self.bits, 2**20, "float16", zero_point=0))

    def combine(self, tensors: CheckpointTensors) -> dict[str, "GptqWeight"]:
        return {f"{module}.weight": GptqWeight(self, tensors, module) for module in tensors.modules_with(".qweight")}


class GptqWeight(IntegerWeight):
    def __init__(self, method: Gptq, tensors: CheckpointTensors, module: str) -> None:
        codes_per_word = 32 // method.bits
        self._zero_point_offset = method.zero_point_offset
        self._codes = tensors.take(f"{module}.qweight", ["I32"], (None, None))
        num_columns, num_rows = self._codes.shape[0] * codes_per_word, self._codes.shape[1]
        group_size = method.group_size or num_columns
        num_groups = math.ceil(num_columns / group_size)
        self._scales = tensors.take(f"{module}.scales", FLOAT_DTYPES, (num_groups, num_rows))
        self._zeros = tensors.take(f"{module}.qzeros", ["I32"], (num_groups, math.ceil(num_rows / codes_per_word)))
        order = None
        if f"{module}.g_idx" in tensors.remaining:
            group_indices = tensors.take(f"{module}.g_idx", ["I32", "I64"], (num_columns,)).read_all()
            order = column_order_of(group_indices, group_size, f"{module}.g_idx")
        integers = IntegerFormat(method.bits, group_size, FLOAT_DTYPES[self._scales.dtype], None, column_order=order)
        super().__init__(self._codes.path, (num_rows, num_columns), integers)

    def unpack_rows(self, rows: range) -> IntegerRows:
        bits = self.integers.bits
        codes = unpack_words(self._codes.read([range(self._codes.shape[0]), rows]).T, bits)
        stored_zeros = unpack_words(self._zeros.read_all(), bits).T[rows.start : rows.stop]
        return IntegerRows(
            codes=in_column_order(codes, self.integers),
            scales=widen(self._scales.read([range(self._scales.shape[0]), rows]).T),
            zero_points=(stored_zeros + np.uint8(self._zero_point_offset)) & np.uint8(2**bits - 1),
        )


def read_group_size(section: JsonConfig) -> int | None:
    """Returns `group_size`, or None if it is -1, which means one group in each row."""
    return None if section.values.get("group_size") == -1 else section.integer("group_size", 128)


def read_gptq_config(section: JsonConfig) -> Gptq:
    check_choice(section.name("bits"), section.integer("bits"), (4, 8))
    checkpoint_format = section.text("checkpoint_format", section.text("format", "gptq"))
    check_choice(section.name("checkpoint_format"), checkpoint_format, _ZERO_POINT_OFFSETS)
    check_choice(section.name("is_marlin_format"), section.flag("is_marlin_format"), (False,))
    return Gptq(section.integer("bits"), read_group_size(section), _ZERO_POINT_OFFSETS[checkpoint_format])

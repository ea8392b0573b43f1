"""AWQ checkpoints in the GEMM layout. A module has these tensors, where each int32 holds the codes of eight outputs:

qweight  [inputs, outputs / 8]
qzeros   [groups, outputs / 8]
scales   [groups, outputs]
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from engine.config import JsonConfig
from engine.config.errors import check_choice
from engine.program.weights import INTEGER, IntegerFormat, IntegerRows, StoredFormat, widen
from engine.weights.gptq import read_group_size
from engine.weights.integer_weight import IntegerWeight, unpack_words
from engine.weights.safetensors_files import FLOAT_DTYPES, StoredTensor
from engine.weights.stored import CheckpointTensors

_BITS = 4
_CODES_PER_WORD = 8


@dataclass(frozen=True)
class Awq:
    group_size: int | None  # None for one group in each row

    @property
    def narrowest_format(self) -> StoredFormat:
        return StoredFormat(INTEGER, integers=IntegerFormat(_BITS, 2**20, "float16", zero_point=0))

    def combine(self, tensors: CheckpointTensors) -> dict[str, "AwqWeight"]:
        return {f"{module}.weight": AwqWeight(self, tensors, module) for module in tensors.modules_with(".qweight")}


class AwqWeight(IntegerWeight):
    def __init__(self, method: Awq, tensors: CheckpointTensors, module: str) -> None:
        self._codes = tensors.take(f"{module}.qweight", ["I32"], (None, None))
        num_columns, num_words = self._codes.shape
        group_size = method.group_size or num_columns
        num_rows, num_groups = num_words * _CODES_PER_WORD, math.ceil(num_columns / group_size)
        self._scales = tensors.take(f"{module}.scales", FLOAT_DTYPES, (num_groups, num_rows))
        self._zeros = tensors.take(f"{module}.qzeros", ["I32"], (num_groups, num_words))
        integers = IntegerFormat(_BITS, group_size, FLOAT_DTYPES[self._scales.dtype], zero_point=None)
        super().__init__(self._codes.path, (num_rows, num_columns), integers)

    def unpack_rows(self, rows: range) -> IntegerRows:
        return IntegerRows(
            codes=_read_outputs(self._codes, rows),
            scales=widen(self._scales.read([range(self._scales.shape[0]), rows]).T),
            zero_points=_read_outputs(self._zeros, rows),
        )


def _read_outputs(packed: StoredTensor, outputs: range) -> NDArray[np.uint8]:
    """Returns a row of codes for each of these outputs. A word has its even outputs first, and then its odd ones."""
    words = range(outputs.start // _CODES_PER_WORD, math.ceil(outputs.stop / _CODES_PER_WORD))
    codes = unpack_words(packed.read([range(packed.shape[0]), words]), _BITS)
    word, place = np.divmod(np.arange(outputs.start, outputs.stop), _CODES_PER_WORD)
    rows: NDArray[np.uint8] = codes.T[(word - words.start) * _CODES_PER_WORD + place % 2 * 4 + place // 2]
    return rows


def read_awq_config(section: JsonConfig) -> Awq:
    check_choice(section.name("bits"), section.integer("bits", _BITS), (_BITS,))
    check_choice(section.name("version"), section.text("version", section.text("format", "gemm")).lower(), ("gemm",))
    check_choice(section.name("zero_point"), section.flag("zero_point", True), (True,))
    return Awq(read_group_size(section))

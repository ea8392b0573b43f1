"""Checkpoints of llm-compressor, in the compressed-tensors format. A module with integer weights has these tensors:

    weight_packed      [outputs, inputs / codes in an int32] with weight_shape; or else `weight`, as int8
    weight_scale       [outputs, groups], or a single number
    weight_zero_point  like the scales, but packed along the outputs if the weights are packed; only if asymmetric
    weight_g_idx       [inputs], each input's group; only if a group's inputs are not neighbours

Codes and zero points are signed. The packed ones are stored with half of their range added.
"""

import math
from dataclasses import dataclass

import numpy as np

from engine.config import EngineError, JsonConfig
from engine.config.errors import check_choice
from engine.program.weights import INTEGER, IntegerFormat, IntegerRows, StoredFormat, widen
from engine.weights.fp8 import Fp8, read_block, take_row_scales
from engine.weights.integer_weight import IntegerWeight, column_order_of, in_column_order, unpack_words
from engine.weights.safetensors_files import FLOAT_DTYPES, StoredTensor
from engine.weights.stored import CheckpointTensors, EncodedWeight

_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mixed-precision")
_BITS_BY_TYPE = {"int": (4, 8), "float": (8,)}


@dataclass(frozen=True)
class CompressedTensors:
    """Modules may differ in their bits and group sizes, so those are read from the shapes of each module's tensors."""

    narrowest_format: StoredFormat
    fp8: Fp8

    def combine(self, tensors: CheckpointTensors) -> dict[str, EncodedWeight]:
        weights: dict[str, EncodedWeight] = {**self.fp8.combine(tensors)}
        for module in tensors.modules_with(".weight_scale"):
            weights[f"{module}.weight"] = CompressedIntegerWeight(tensors, module)
        tensors.discard(*(name for name in tensors.remaining if name.endswith(".input_zero_point")))
        return weights


class CompressedIntegerWeight(IntegerWeight):
    def __init__(self, tensors: CheckpointTensors, module: str) -> None:
        self._is_packed = f"{module}.weight_packed" in tensors.remaining
        self._codes, shape, bits = _take_codes(tensors, module, self._is_packed)
        num_rows, num_columns = shape
        if len(tensors.remaining[f"{module}.weight_scale"].shape) == 2:
            self._scales = tensors.take(f"{module}.weight_scale", FLOAT_DTYPES, (num_rows, None))
        else:
            self._scales = take_row_scales(tensors, f"{module}.weight_scale", num_rows)
        num_groups = self._scales.shape[1]
        if num_columns % num_groups:
            raise EngineError(
                f"{module}.weight_scale has {num_groups} groups, which do not divide {num_columns} inputs"
            )
        group_size = num_columns // num_groups

        self._zeros = None
        zeros_name = f"{module}.weight_zero_point"
        if zeros_name in tensors.remaining and self._is_packed:
            self._zeros = tensors.take(zeros_name, ["I32"], (math.ceil(num_rows * bits / 32), num_groups))
        elif zeros_name in tensors.remaining:
            self._zeros = tensors.take(zeros_name, ["I8"], self._scales.shape)
        order = None
        if f"{module}.weight_g_idx" in tensors.remaining:
            group_indices = tensors.take(f"{module}.weight_g_idx", ["I32", "I64"], (num_columns,)).read_all()
            order = column_order_of(group_indices, group_size, f"{module}.weight_g_idx")
        zero_point = None if self._zeros else 2 ** (bits - 1)
        integers = IntegerFormat(bits, group_size, FLOAT_DTYPES[self._scales.dtype], zero_point, column_order=order)
        super().__init__(self._codes.path, shape, integers)

    def unpack_rows(self, rows: range) -> IntegerRows:
        bits, (num_rows, num_columns) = self.integers.bits, self.shape
        sign_bit = np.uint8(0 if self._is_packed else 128)  # flipping it adds 128 to a signed byte
        codes = unpack_words(self._codes.read_rows(rows), bits)[:, :num_columns] ^ sign_bit
        scales = np.broadcast_to(widen(self._scales.read_all()), (num_rows, self._scales.shape[1]))
        zero_points = None
        if self._zeros:
            zero_points = (unpack_words(self._zeros.read_all().T, bits).T ^ sign_bit)[rows.start : rows.stop]
        return IntegerRows(in_column_order(codes, self.integers), scales[rows.start : rows.stop], zero_points)


def _take_codes(tensors: CheckpointTensors, module: str, is_packed: bool) -> tuple[StoredTensor, tuple[int, ...], int]:
    """Returns a module's codes, the shape of its matrix, and the bits of a code."""
    if not is_packed:
        codes = tensors.take(f"{module}.weight", ["I8"], (None, None))
        return codes, codes.shape, 8
    num_rows, num_columns = map(int, tensors.take(f"{module}.weight_shape", ["I32", "I64"], (2,)).read_all())
    has_bytes = tensors.remaining[f"{module}.weight_packed"].shape[-1:] == (math.ceil(num_columns / 4),)
    bits = 8 if has_bytes else 4
    codes = tensors.take(f"{module}.weight_packed", ["I32"], (num_rows, math.ceil(num_columns * bits / 32)))
    return codes, (num_rows, num_columns), bits


def read_compressed_tensors_config(section: JsonConfig) -> CompressedTensors:
    check_choice(section.name("format"), section.text("format"), _FORMATS)
    sparsity = section.section("sparsity_config")
    check_choice(sparsity.name("format"), sparsity.text("format", "dense"), ("dense",))
    if section.section("transform_config").values:
        raise EngineError(f"{section.name('transform_config')} is set, but the engine applies no such transforms")

    groups = section.section("config_groups")
    blocks, integer_bits = set(), set()
    for name in groups.values:
        weights = groups.section(name).section("weights")
        number_type, bits = weights.text("type", "int"), weights.integer("num_bits")
        check_choice(weights.name("type"), number_type, _BITS_BY_TYPE)
        check_choice(weights.name("num_bits"), bits, _BITS_BY_TYPE[number_type])
        if number_type == "float":
            blocks.add(read_block(weights, "block_structure"))
        else:
            check_choice(weights.name("strategy"), weights.text("strategy", "group"), ("group", "channel", "tensor"))
            integer_bits.add(bits)
    if len(blocks) > 1:
        raise EngineError(f"{groups.source} has FP8 weights with several block structures; expected one")
    fp8 = Fp8(blocks.pop() if blocks else None)
    if not integer_bits:
        return CompressedTensors(fp8.narrowest_format, fp8)
    return CompressedTensors(StoredFormat(INTEGER, integers=IntegerFormat(min(integer_bits), 2**20, "float16", 0)), fp8)

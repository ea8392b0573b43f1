"""FP8 checkpoints: a matrix is float8 codes, with a scale for each block, for each row, or for the whole matrix."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from engine.config import JsonConfig
from engine.config.errors import check_choice, check_integer
from engine.program.weights import FP8, FP8_VALUES, StoredFormat, widen
from engine.weights.safetensors_files import FLOAT_DTYPES, FP8_DTYPE, StoredTensor
from engine.weights.stored import CheckpointTensors

# The scales of activations and of the KV cache. The engine keeps activations wider, and chooses its own KV scales.
_ACTIVATION_SCALES = (".input_scale", ".k_scale", ".v_scale", ".kv_scale", ".q_scale", ".prob_scale")


@dataclass(frozen=True)
class Fp8Weight:
    codes: StoredTensor
    scales: StoredTensor  # one for each block, or a single one for all
    block: tuple[int, int]  # the rows and columns that share one scale

    @property
    def path(self) -> Path:
        return self.codes.path

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape

    def stored_format(self, columns: range) -> StoredFormat:
        return StoredFormat(FP8, self.block)

    def read(self, ranges: Sequence[range]) -> NDArray[np.float32]:
        values: NDArray[np.float32] = FP8_VALUES[self.codes.read(ranges)] * self.read_scales(ranges)
        return values

    def read_scales(self, ranges: Sequence[range]) -> NDArray[np.float32]:
        """Returns the scale of each element in these rows and columns of the matrix."""
        block_rows, block_columns = (
            np.minimum(np.arange(indices.start, indices.stop, indices.step) // block_size, num_blocks - 1)
            for indices, block_size, num_blocks in zip(ranges, self.block, self.scales.shape, strict=True)
        )
        values = widen(self.scales.read_rows(range(block_rows[0], block_rows[-1] + 1)))
        return np.asarray(values.take(block_columns, axis=1).take(block_rows - block_rows[0], axis=0))


@dataclass(frozen=True)
class Fp8:
    block: tuple[int, int] | None = None  # None if a scale covers whole rows

    @property
    def narrowest_format(self) -> StoredFormat:
        return StoredFormat(FP8, self.block or (1, 2**30))

    def combine(self, tensors: CheckpointTensors) -> dict[str, Fp8Weight]:
        weights = {}
        for name, codes in list(tensors.remaining.items()):
            if codes.dtype != FP8_DTYPE or len(codes.shape) != 2:
                continue
            has_plain_scales = f"{name}_scale" in tensors.remaining
            if self.block:
                # DeepSeek calls the scales of "x.weight" "x.weight_scale_inv". Despite the name, they multiply.
                scales_name = f"{name}_scale" if has_plain_scales else f"{name}_scale_inv"
                shape = [-(-size // block_size) for size, block_size in zip(codes.shape, self.block, strict=True)]
                weights[name] = Fp8Weight(codes, tensors.take(scales_name, FLOAT_DTYPES, shape), self.block)
            elif has_plain_scales:
                scales = take_row_scales(tensors, f"{name}_scale", codes.shape[0])
                weights[name] = Fp8Weight(codes, scales, (1, codes.shape[1]))
        tensors.discard(*weights, *(name for name in tensors.remaining if name.endswith(_ACTIVATION_SCALES)))
        return weights


def take_row_scales(tensors: CheckpointTensors, name: str, num_rows: int) -> StoredTensor:
    """Returns a column of scales, with one for each row or a single one for all rows."""
    shape = tensors.remaining[name].shape
    if shape in ((), (1,), (1, 1)):
        return tensors.take(name, FLOAT_DTYPES).reshaped(1, 1)
    return tensors.take(name, FLOAT_DTYPES, (num_rows, 1)[: len(shape)]).reshaped(num_rows, 1)


def read_block(section: JsonConfig, key: str) -> tuple[int, int] | None:
    sizes = section.items(key)
    check_choice(f"the length of {section.name(key)}", len(sizes), (0, 2))
    if not sizes:
        return None
    rows, columns = (check_integer(section.name(key), size, 1, 2**31 - 1) for size in sizes)
    return rows, columns


def read_fp8_config(section: JsonConfig) -> Fp8:
    check_choice(section.name("fmt"), section.text("fmt", "e4m3"), ("e4m3",))
    return Fp8(read_block(section, "weight_block_size"))


def read_modelopt_config(section: JsonConfig) -> Fp8:
    """Reads the settings of NVIDIA's Model Optimizer."""
    check_choice(section.name("quant_algo"), section.text("quant_algo"), ("FP8",))
    return Fp8()

"""Block-FP8 checkpoints, such as DeepSeek-V3's: a matrix is float8 codes, and a second tensor has block scales."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from engine.config import EngineError, JsonConfig
from engine.config.errors import check_integer
from engine.program.weights import FP8, StoredFormat, widen
from engine.weights.safetensors_files import FP8_DTYPE, StoredTensor

SCALES_SUFFIX = "_scale_inv"  # the scales of "x.weight" are "x.weight_scale_inv". Despite the name, they multiply.


@dataclass(frozen=True)
class BlockFp8:
    block: tuple[int, int]  # the rows and columns that share one scale

    @property
    def stored_format(self) -> StoredFormat:
        return StoredFormat(FP8, self.block)

    def applies_to(self, stored: StoredTensor) -> bool:
        """Returns whether a tensor is quantised. Norms, routers and embeddings are stored as floats."""
        return stored.dtype == FP8_DTYPE and len(stored.shape) == 2

    def scales_shape(self, matrix_shape: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(-(-size // block_size) for size, block_size in zip(matrix_shape, self.block, strict=True))

    def read_scales(self, scales: StoredTensor, ranges: Sequence[range]) -> NDArray[np.float32]:
        """Returns the scale of each element in these rows and columns of the matrix."""
        block_rows, block_columns = (
            np.arange(indices.start, indices.stop, indices.step) // block_size
            for indices, block_size in zip(ranges, self.block, strict=True)
        )
        values = widen(scales.read([range(block_rows[0], block_rows[-1] + 1), range(scales.shape[1])]))
        return np.asarray(values.take(block_columns, axis=1).take(block_rows - block_rows[0], axis=0))


def read_quantization_config(config: JsonConfig) -> BlockFp8 | None:
    """Returns how a checkpoint's matrices are quantised, if they are. Any method but block-FP8 is refused."""
    if "quantization_config" not in config:
        return None
    section = config.section("quantization_config")
    sizes = section.items("weight_block_size")
    if section.values.get("quant_method") != "fp8" or section.text("fmt", "e4m3") != "e4m3" or len(sizes) != 2:
        raise EngineError(
            f"{section.source} marks a checkpoint that is already quantised, and not as block-FP8; "
            'use its bf16, fp16 or fp32 original, with quantization="wint8" or "wint4"'
        )
    rows, columns = (check_integer(section.name("weight_block_size"), size, 1, 2**31 - 1) for size in sizes)
    return BlockFp8((rows, columns))

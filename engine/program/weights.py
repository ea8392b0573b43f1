"""The interface through which a backend reads weights.

A *weight source* knows a checkpoint's files and how its tensors are stored. A *packed format* is a backend's own layout
of a matrix in memory. Neither knows the other: a backend asks for a tensor's StoredFormat, chooses a packed format, and
then reads either the values or, to keep a quantised checkpoint as it is, the stored codes and scales.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from engine.program.ops import Tensor

# NumPy has no bfloat16, and the package that adds it takes most of a second to import. So those are held as raw bits.
ARRAY_TYPES: dict[str, np.dtype[Any]] = {
    "float32": np.dtype("f4"),
    "float16": np.dtype("f2"),
    "bfloat16": np.dtype("u2"),
}
FP8 = "fp8"  # float8 e4m3fn


class StoredFormat(NamedTuple):
    """How a checkpoint stores a tensor."""

    dtype: str  # a key of ARRAY_TYPES, or FP8
    scale_block: tuple[int, int] | None = None  # in a quantised matrix, the rows and columns that share one scale

    @property
    def float_dtype(self) -> str:
        """The dtype for a backend that keeps the tensor as plain floats, unless the user chose another."""
        return "bfloat16" if self.scale_block else self.dtype


StoredFormats = Callable[[Tensor], StoredFormat]


class QuantizedRows(NamedTuple):
    """Rows of a quantised matrix as they are stored. A value is its code times the scale of its group of columns."""

    codes: NDArray[np.uint8]
    scales: NDArray[np.float32]  # [rows, groups]


class WeightSource(Protocol):
    """Gives a rank its shard of each tensor of its program. `rows` counts within the shard."""

    def stored_format(self, tensor: Tensor) -> StoredFormat: ...

    def read(self, tensor: Tensor, rows: range | None = None) -> NDArray[Any]:
        """Returns the values, dequantised if necessary, in one of ARRAY_TYPES that loses nothing."""

    def read_quantized(self, tensor: Tensor, rows: range, group_size: int) -> QuantizedRows:
        """Returns the rows of a tensor that has a `scale_block`. Each group of columns must lie within one block."""


def _fp8_values() -> NDArray[np.float32]:
    exponent, fraction = np.divmod(np.arange(128), 8)
    magnitudes = np.where(exponent > 0, (8 + fraction) * 2.0 ** (exponent - 10), fraction * 2.0**-9)
    magnitudes[-1] = np.nan
    return np.concatenate([magnitudes, -magnitudes], dtype=np.float32)


FP8_VALUES = _fp8_values()  # the value of each float8 e4m3fn byte


def widen(stored: NDArray[Any]) -> NDArray[np.float32]:
    """Converts an array of one of ARRAY_TYPES to float32."""
    if stored.dtype == ARRAY_TYPES["bfloat16"]:
        stored = np.left_shift(stored, 16, dtype=np.uint32).view(np.float32)
    return stored.astype(np.float32, copy=False)

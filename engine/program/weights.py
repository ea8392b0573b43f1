"""The interface through which a backend reads weights.

A *weight source* knows a checkpoint's files and how its tensors are stored. A *packed format* is a backend's own layout
of a matrix in memory. Neither knows the other: a backend asks for a tensor's StoredFormat, chooses a packed format, and
then reads either the values or, to keep a quantised checkpoint as it is, the stored codes and scales.
"""

import re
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
INTEGER = "integer"


class IntegerFormat(NamedTuple):
    """How a quantised matrix turns unsigned codes into weights. It covers GGUF's types, AWQ, GPTQ and MXFP4.

        weight = (code - zero point) * scale * sub-scale - minimum * sub-minimum

    Each group of a row's columns has a scale, and optionally a zero point and a minimum. GGUF's K-quants divide a group
    into sub-groups, each with two small integer factors. In the other formats those factors are 1.
    """

    bits: int
    group_size: int
    scale_dtype: str  # of the scales and the minimums; a key of ARRAY_TYPES
    zero_point: int | None  # None if each group has its own
    has_minimums: bool = False
    sub_group_size: int = 0  # 0 without sub-groups
    levels: bytes = b""  # if there are any, a 4-bit code picks one, which then takes the code's place in the formula
    # If the quantiser reordered the columns, these are the int32 indices of the columns to which the codes belong.
    column_order: bytes | None = None


INTEGER_BLOCK = 32  # a format's group size is a multiple of this many columns


class IntegerRows(NamedTuple):
    """Rows of a matrix in an IntegerFormat. Each array has an entry for each row, and then for each of its groups."""

    codes: NDArray[np.uint8]
    scales: NDArray[np.float32]
    zero_points: NDArray[np.uint8] | None = None
    minimums: NDArray[np.float32] | None = None
    sub_scales: NDArray[np.int8] | None = None
    sub_minimums: NDArray[np.int8] | None = None


class StoredFormat(NamedTuple):
    """How a checkpoint stores a tensor."""

    dtype: str  # a key of ARRAY_TYPES, FP8 or INTEGER
    scale_block: tuple[int, int] | None = None  # in an FP8 matrix, the rows and columns that share one scale
    # This is None for an INTEGER matrix whose shard splits its groups, and which can only be read dequantised.
    integers: IntegerFormat | None = None

    @property
    def float_dtype(self) -> str:
        """The dtype for a backend that keeps the tensor as plain floats, unless the user chose another."""
        if self.dtype in ARRAY_TYPES:
            return self.dtype
        return "float16" if self.integers and self.integers.scale_dtype == "float16" else "bfloat16"


StoredFormats = Callable[[Tensor], StoredFormat]


class QuantizedRows(NamedTuple):
    """Rows of an FP8 matrix as they are stored. A value is its code times the scale of its group of columns."""

    codes: NDArray[np.uint8]
    scales: NDArray[np.float32]  # [rows, groups]


class WeightSource(Protocol):
    """Gives a rank its shard of each tensor of its program. `rows` counts within the shard."""

    def stored_format(self, tensor: Tensor) -> StoredFormat: ...

    def read(self, tensor: Tensor, rows: range | None = None) -> NDArray[Any]:
        """Returns the values, dequantised if necessary, in one of ARRAY_TYPES that loses nothing."""

    def read_quantized(self, tensor: Tensor, rows: range, group_size: int) -> QuantizedRows:
        """Returns the rows of a tensor that has a `scale_block`. Each group of columns must lie within one block."""

    def read_integers(self, tensor: Tensor, rows: range) -> IntegerRows:
        """Returns the rows of a tensor whose stored format has `integers`."""

    def fingerprint(self) -> str:
        """Returns a text that differs whenever a read could give other values. It looks at the files at each call."""


class TensorNames(NamedTuple):
    """How the names in a family's checkpoints differ from those that its `forward` uses. Patterns are regexes."""

    renames: tuple[tuple[str, str], ...] = ()  # each pattern and its replacement are applied to every stored name
    unused: tuple[str, ...] = ()  # tensors that the model need not read, such as a training head

    def rename(self, name: str) -> str:
        for pattern, replacement in self.renames:
            name = re.sub(pattern, replacement, name)
        return name

    def may_be_unused(self, name: str) -> bool:
        return any(re.search(pattern, name) for pattern in self.unused)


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

"""How a backend is handed a checkpoint's tensors."""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from engine.program.ops import Tensor

# NumPy has no bfloat16, and the package that adds it takes most of a second to import: so those are held as bits.
ARRAY_TYPES: dict[str, np.dtype[Any]] = {
    "float32": np.dtype("f4"),
    "float16": np.dtype("f2"),
    "bfloat16": np.dtype("u2"),
}

FP8 = "fp8"  # a matrix of a block-FP8 checkpoint
StoredDtype = Callable[[Tensor], str]


class Weights(Protocol):
    def dtype(self, tensor: Tensor) -> str:
        """FP8, or the one of ARRAY_TYPES to keep it in unless the user chose another."""

    def read(self, tensor: Tensor, rows: range | None = None) -> NDArray[Any]:
        """The rank's share, or `rows` of that, in whichever of ARRAY_TYPES loses nothing."""

    def read_fp8(self, tensor: Tensor, rows: range, group: int) -> tuple[NDArray[np.uint8], NDArray[np.float32]]:
        """Those rows' bytes, and their scale for each `group` columns, which must lie within one block."""


def float_dtype(stored: str) -> str:
    """For a backend that widens FP8."""
    return "bfloat16" if stored == FP8 else stored


def _fp8_values() -> NDArray[np.float32]:
    exponent, fraction = np.divmod(np.arange(128), 8)
    sizes = np.where(exponent > 0, (8 + fraction) * 2.0 ** (exponent - 10), fraction * 2.0**-9)
    sizes[-1] = np.nan
    return np.concatenate([sizes, -sizes], dtype=np.float32)


FP8_VALUES = _fp8_values()  # of each float8 e4m3fn byte


def widen(stored: NDArray[Any]) -> NDArray[np.float32]:
    if stored.dtype == ARRAY_TYPES["bfloat16"]:
        stored = np.left_shift(stored, 16, dtype=np.uint32).view(np.float32)
    return stored.astype(np.float32, copy=False)

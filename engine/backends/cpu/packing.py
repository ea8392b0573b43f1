"""Chooses a packed format for each of a program's matrices, and packs the weights a few megabytes at a time."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine.backends.cpu.abi import STORAGE, structs
from engine.backends.cpu.balance import SAMPLE_ROWS, balance
from engine.backends.cpu.context import ALIGNMENT, NativeContext
from engine.config.quantization import choose_packed_format
from engine.program.backend import BackendConfig
from engine.program.ops import Experts, Linear, Matrix, MatrixGroup, Norm, Program, Tensor
from engine.program.weights import ARRAY_TYPES, StoredFormats, WeightSource, widen

_STORAGE_OF_ARRAY_TYPE = {array_type: STORAGE[dtype] for dtype, array_type in ARRAY_TYPES.items()}
_QUANTIZED_FORMATS = {4: "wint4", 6: "wint6", 8: "wint8"}
_QUANTIZED_STORAGES = {STORAGE[name] for name in _QUANTIZED_FORMATS.values()}
_MORE_PRECISE_THAN_BFLOAT16 = {STORAGE["float32"], STORAGE["float16"]}

# A matrix is read in slices of rows. Their size is an estimate that trades peak memory against the number of calls.
_SLICE_WEIGHTS = 1 << 21
_SLICE_ROW_MULTIPLE = 64  # makes a slice a whole number of strips on every instruction set


def plan_matrices(
    context: NativeContext, config: BackendConfig, stored: StoredFormats
) -> dict[Matrix, tuple[Any, int]]:
    """Returns, for each matrix, its PackedMatrix struct without an address and its aligned size in bytes."""
    plan = {}
    for group in config.program.matrix_groups:
        storage = STORAGE[_choose_format(group, config, stored)]
        for matrix in group:
            packed = structs.PackedMatrix(
                storage=storage, rows=matrix.outputs, columns=matrix.columns, gated=matrix.gated
            )
            num_bytes = context.library.engine_packed_bytes(packed)
            padding = -num_bytes % ALIGNMENT
            plan[matrix] = packed, num_bytes + padding
    return plan


def _choose_format(group: MatrixGroup, config: BackendConfig, stored: StoredFormats) -> str:
    if group[0].min_bits == 32:
        return "float32"
    if config.quantization:
        return choose_packed_format(config.quantization, group[0].min_bits, _QUANTIZED_FORMATS)
    if config.dtype != "auto":
        return config.dtype
    dtypes = {stored(part).float_dtype for matrix in group for part in matrix.parts}
    return dtypes.pop() if len(dtypes) == 1 else "float32"


def _input_norms(program: Program) -> dict[Matrix, Norm | None]:
    """Returns the norm that is applied to each matrix's input."""
    norms: dict[Matrix, Norm | None] = {}
    for op in program.ops:
        if isinstance(op, Linear):
            norms.setdefault(op.matrix, op.norm)
        elif isinstance(op, Experts):
            norms |= dict.fromkeys(op.ups, op.norm)
    return norms


class PackedWeights:
    """Packs all matrices into one allocation, in the order in which a step reads them."""

    def __init__(
        self, context: NativeContext, config: BackendConfig, weights: WeightSource, advance: Callable[[float], None]
    ) -> None:
        self._context = context
        self._weights = weights
        self.packed: dict[Matrix, Any] = {}
        # For each quantised matrix, the factors by which its inputs must be multiplied. See balance.py.
        self.input_scales: dict[Matrix, NDArray[np.float32]] = {}

        plan = plan_matrices(context, config, weights.stored_format)
        norms = _input_norms(config.program)
        self.is_low_precision = any(packed.storage not in _MORE_PRECISE_THAN_BFLOAT16 for packed, _ in plan.values())
        total_bytes = sum(num_bytes for _, num_bytes in plan.values())
        address = context.allocate((total_bytes,), np.uint8).ctypes.data
        for matrix, (packed, num_bytes) in plan.items():
            packed.data = address
            self.packed[matrix] = packed
            self._pack(matrix, norms.get(matrix))
            address += num_bytes
            advance(num_bytes / total_bytes)

    def vector(self, tensor: Tensor) -> NDArray[np.float32]:
        """Reads a bias or a norm's weight."""
        return widen(self._weights.read(tensor)).ravel()

    def unpack(self, matrix: Matrix) -> NDArray[np.float32]:
        """Returns the values that a packed matrix stands for, including its rounding errors."""
        values = np.empty((matrix.outputs, matrix.columns), np.float32)
        self._context.library.engine_unpack(self.packed[matrix], values.ctypes.data)
        return values * self.input_scales.get(matrix, np.float32(1))

    def _pack(self, matrix: Matrix, norm: Norm | None) -> None:
        packed = self.packed[matrix]
        column_gain = None
        if packed.storage in _QUANTIZED_STORAGES:
            norm_gain = self.vector(norm.gain) if norm else None
            column_scales, mean = balance(self._sample_rows(matrix), norm_gain)
            self.input_scales[matrix] = column_scales
            column_gain = np.reciprocal(column_scales)
            if mean is not None:
                packed.mean = self._context.constant(mean * column_gain)
        if matrix.gated:
            gate, up = matrix.parts
            self._pack_rows(packed, (gate,), column_gain, is_up=False)
            self._pack_rows(packed, (up,), column_gain, is_up=True)
        else:
            self._pack_rows(packed, matrix.parts, column_gain, is_up=False)

    def _pack_rows(
        self, packed: Any, parts: tuple[Tensor, ...], column_gain: NDArray[np.float32] | None, *, is_up: bool
    ) -> None:
        for first_row, rows in self._read_slices(parts):
            source = structs.SourceRows(
                data=rows.ctypes.data,
                gain=None if column_gain is None else column_gain.ctypes.data,
                storage=_STORAGE_OF_ARRAY_TYPE[rows.dtype],
                first_row=first_row,
                num_rows=len(rows),
                is_up=is_up,
            )
            self._context.library.engine_pack(self._context.handle, packed, source)

    def _sample_rows(self, matrix: Matrix) -> NDArray[np.float32]:
        """Returns about SAMPLE_ROWS evenly spaced rows."""
        total_rows = sum(part.shape[0] for part in matrix.parts)
        step = max(total_rows // SAMPLE_ROWS, 1)
        return np.concatenate([widen(rows[::step]) for _, rows in self._read_slices(matrix.parts)])

    def _read_slices(self, parts: tuple[Tensor, ...]) -> Iterator[tuple[int, NDArray[Any]]]:
        """Yields the stacked parts as slices of rows, each with the index of its first row."""
        total_rows = sum(part.shape[0] for part in parts)
        columns = parts[0].shape[1]
        slice_rows = max(_SLICE_WEIGHTS // columns // _SLICE_ROW_MULTIPLE, 1) * _SLICE_ROW_MULTIPLE
        for first_row in range(0, total_rows, slice_rows):
            pieces = []
            start = first_row  # relative to the current part
            for part in parts:
                rows_in_part = range(max(start, 0), min(start + slice_rows, part.shape[0]))
                if rows_in_part:
                    pieces.append(self._weights.read(part, rows_in_part))
                start -= part.shape[0]
            if len({piece.dtype for piece in pieces}) > 1:
                pieces = [widen(piece) for piece in pieces]
            yield first_row, pieces[0] if len(pieces) == 1 else np.concatenate(pieces)

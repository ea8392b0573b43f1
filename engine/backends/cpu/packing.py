"""Chooses a packed format for each of a program's matrices, and packs the weights a few megabytes at a time."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine.backends.cpu.abi import STORAGE, structs
from engine.backends.cpu.balance import SAMPLE_ROWS, balance
from engine.backends.cpu.context import ALIGNMENT, NativeContext
from engine.backends.cpu.weight_cache import WeightCache
from engine.backends.cpu.weight_cache_key import weight_cache_key
from engine.config.quantization import choose_packed_format
from engine.program.backend import BackendConfig
from engine.program.ops import Experts, Linear, Matrix, MatrixGroup, Norm, Program, Tensor
from engine.program.weights import (
    ARRAY_TYPES,
    FP8,
    INTEGER,
    IntegerFormat,
    IntegerRows,
    QuantizedRows,
    StoredFormat,
    StoredFormats,
    WeightSource,
    widen,
)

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
    for program_group in config.program.matrix_groups:
        groups = [program_group]
        if len(program_group) == 1:
            groups = [MatrixGroup([segment]) for segment in _segments(program_group[0], config, stored)]
        for group in groups:
            packed_format = _choose_format(context, group, config, stored)
            for matrix in group:
                packed = _describe(matrix, packed_format)
                num_bytes = context.library.engine_packed_bytes(packed)
                padding = -num_bytes % ALIGNMENT
                plan[matrix] = packed, num_bytes + padding
    return plan


def _segments(matrix: Matrix, config: BackendConfig, stored: StoredFormats) -> list[Matrix]:
    """Splits a fused matrix where its parts are quantised differently, as Q, K and V are in most GGUF files."""
    if matrix.gated or config.dtype == "float32":
        return [matrix]
    runs = groupby(matrix.parts, key=lambda part: stored(part).integers)
    return [replace(matrix, parts=tuple(parts)) for _, parts in runs]


def _choose_format(
    context: NativeContext, group: MatrixGroup, config: BackendConfig, stored: StoredFormats
) -> str | IntegerFormat:
    """Stored integers stay as they are unless the user asks for float32, and FP8 unless they ask for any format."""
    if group[0].min_bits == 32 or config.dtype == "float32":
        return "float32"
    formats_by_part = {part: stored(part) for matrix in group for part in matrix.parts}
    formats = set(formats_by_part.values())
    first_format = next(iter(formats))
    if len(formats) == 1 and first_format.integers:
        return first_format.integers
    if config.quantization and all(stored_format.dtype != INTEGER for stored_format in formats):
        return choose_packed_format(config.quantization, group[0].min_bits, _QUANTIZED_FORMATS)
    if config.dtype != "auto":
        return config.dtype
    is_fp8 = all(_fits_fp8_groups(part, stored_format, context) for part, stored_format in formats_by_part.items())
    if is_fp8 and not context.is_built_for_amx:  # FP8 has no AMX kernel, so there bfloat16 prefills much faster
        return FP8
    dtypes = {stored_format.float_dtype for stored_format in formats}
    return dtypes.pop() if len(dtypes) == 1 else "float32"


def _fits_fp8_groups(part: Tensor, stored: StoredFormat, context: NativeContext) -> bool:
    """Returns whether the part is FP8, and each packed group of its columns lies within one stored scale block."""
    if stored.scale_block is None:
        return False
    column_axis = 0 if part.transposed else 1
    columns, block_width = part.shards[column_axis].indices, stored.scale_block[column_axis]
    second_block_start = block_width - columns.start % block_width  # counted within this rank's shard
    block_starts = range(second_block_start, len(columns), block_width)
    # The blocks are evenly spaced, so all of them start where a group does if the first two do.
    return all(start % context.fp8_group_size == 0 for start in block_starts[:2])


def _describe(matrix: Matrix, packed_format: str | IntegerFormat) -> Any:
    """Returns a PackedMatrix struct that does not yet point to any weights."""
    packed = structs.PackedMatrix(rows=matrix.outputs, columns=matrix.columns, gated=matrix.gated)
    if isinstance(packed_format, str):
        packed.storage = STORAGE[packed_format]
    else:
        packed.storage = STORAGE[INTEGER]
        packed.integers = integer_format_struct(packed_format)
    return packed


@cache
def _lasting_array(values: bytes) -> NDArray[np.uint8]:
    """The cache keeps the array alive for the kernels that point to it."""
    return np.frombuffer(values, np.uint8)


def integer_format_struct(integers: IntegerFormat) -> Any:
    """Returns the format as a struct of abi.h, without its column order."""
    return structs.IntegerFormat(
        levels=_lasting_array(integers.levels).ctypes.data if integers.levels else None,
        max_level=max(integers.levels, default=0),
        bits=integers.bits,
        group_size=integers.group_size,
        scale_storage=STORAGE[integers.scale_dtype],
        zero_point=-1 if integers.zero_point is None else integers.zero_point,
        has_minimums=integers.has_minimums,
        sub_group_size=integers.sub_group_size,
    )


def _input_norms(program: Program) -> dict[Tensor, Norm | None]:
    """Returns the norm that is applied to the input of each part of a matrix."""
    norms: dict[Tensor, Norm | None] = {}
    for op in program.ops:
        if isinstance(op, Linear):
            for part in op.matrix.parts:
                norms.setdefault(part, op.norm)
        elif isinstance(op, Experts):
            norms |= {matrix.parts[0]: op.norm for matrix in op.ups}
    return norms


def _balance_bytes(packed: Any) -> int:
    """Returns the size of the two float32 rows, of column scales and of the mean, that a quantised matrix has."""
    return 2 * 4 * int(packed.columns) if packed.storage in _QUANTIZED_STORAGES else 0


class PackedWeights:
    """Holds all matrices in one block of memory, in the order in which a step reads them.

    The block ends with the column scales and the mean of each quantised matrix. It holds no addresses, so the weight
    cache can store it as it is.
    """

    def __init__(
        self, context: NativeContext, config: BackendConfig, weights: WeightSource, advance: Callable[[float], None]
    ) -> None:
        self._context = context
        self._config = config
        self._weights = weights
        self.packed: dict[Matrix, Any] = {}
        # For each quantised matrix, the factors by which its inputs must be multiplied. See balance.py.
        self.input_scales: dict[Matrix, NDArray[np.float32]] = {}

        plan = plan_matrices(context, config, weights.stored_format)
        self.is_low_precision = any(packed.storage not in _MORE_PRECISE_THAN_BFLOAT16 for packed, _ in plan.values())
        self._plan = plan
        self._matrix_bytes = sum(num_bytes for _, num_bytes in plan.values())
        self._block_bytes = self._matrix_bytes + sum(_balance_bytes(packed) for packed, _ in plan.values())

        weight_cache = self._weight_cache()
        if weight_cache is None:
            self._pack_all(advance)
            return
        fingerprint = weights.fingerprint()
        key = weight_cache_key(fingerprint, context, config, plan, _input_norms(config.program))
        # Linux will not move pages to another NUMA node if a second process has mapped them too.
        is_placed_on_nodes = any(share.node is not None for share in config.thread_placement)
        cached_block = weight_cache.load(key, self._block_bytes, copy=is_placed_on_nodes)
        if cached_block is not None:
            self._use_cached(cached_block)
            advance(1)
            return
        block = self._pack_all(advance)
        if weights.fingerprint() == fingerprint:  # otherwise the checkpoint was overwritten while it was being read
            weight_cache.store(key, block)

    def vector(self, tensor: Tensor) -> NDArray[np.float32]:
        """Reads a bias or a norm's weight."""
        return widen(self._weights.read(tensor)).ravel()

    def segments(self, matrix: Matrix) -> list[Matrix]:
        """Returns the matrices that were packed for one of the program's. Stacked by rows, they are that matrix."""
        return _segments(matrix, self._config, self._weights.stored_format)

    def unpack(self, matrix: Matrix) -> NDArray[np.float32]:
        """Returns the values that a packed matrix stands for, including its rounding errors."""
        unpacked = []
        for segment in self.segments(matrix):
            values = np.empty((segment.outputs, segment.columns), np.float32)
            self._context.library.engine_unpack(self.packed[segment], values.ctypes.data)
            unpacked.append(values * self.input_scales.get(segment, np.float32(1)))
        return np.concatenate(unpacked)

    def _weight_cache(self) -> WeightCache | None:
        """Only quantised weights are cached. Floats pack quickly, and would take as much disk space as the model."""
        if not self._config.cache_weights or self._config.dtype == "float32":
            return None
        stored_dtypes = {self._weights.stored_format(matrix.parts[0]).dtype for matrix in self._plan}
        if not self._config.quantization and stored_dtypes.issubset(ARRAY_TYPES):
            return None
        weight_cache = WeightCache.from_environment()
        return weight_cache if weight_cache.max_bytes else None

    def _place_in(self, block: NDArray[np.uint8]) -> dict[Matrix, NDArray[np.float32]]:
        """Points each matrix into the block. Returns the rows of column scales and mean of each quantised one."""
        balances = {}
        address, balance_start = block.ctypes.data, self._matrix_bytes
        for matrix, (packed, num_bytes) in self._plan.items():
            self.packed[matrix] = packed
            packed.data = address
            address += num_bytes
            if packed.storage in _QUANTIZED_STORAGES:
                balance_stop = balance_start + _balance_bytes(packed)
                balances[matrix] = block[balance_start:balance_stop].view(np.float32).reshape(2, -1)
                balance_start = balance_stop
            elif packed.storage == STORAGE[INTEGER]:
                integers = self._weights.stored_format(matrix.parts[0]).integers
                if integers and integers.column_order:
                    order = np.frombuffer(integers.column_order, np.int32)
                    packed.integers.column_order = self._context.constant(order, np.int32)
        return balances

    def _use_cached(self, block: NDArray[np.uint8]) -> None:
        self._context.keep(block)
        for matrix, (column_scales, mean) in self._place_in(block).items():
            self._set_balance(matrix, column_scales, mean)

    def _pack_all(self, advance: Callable[[float], None]) -> NDArray[np.uint8]:
        block = self._context.allocate((self._block_bytes,), np.uint8)
        balances = self._place_in(block)
        norms = _input_norms(self._config.program)
        for matrix, (_, num_bytes) in self._plan.items():
            if matrix in balances:
                norm = norms.get(matrix.parts[0])
                column_scales, mean = balance(self._sample_rows(matrix), self.vector(norm.gain) if norm else None)
                balances[matrix][0] = column_scales
                balances[matrix][1] = 0 if mean is None else mean * np.reciprocal(column_scales)
                self._set_balance(matrix, *balances[matrix])
            self._pack(matrix)
            advance(num_bytes / self._matrix_bytes)
        return block

    def _set_balance(self, matrix: Matrix, column_scales: NDArray[np.float32], mean: NDArray[np.float32]) -> None:
        """The rows are copied, so that nothing but the context keeps the block alive. A mean of zeros is no mean."""
        self.input_scales[matrix] = column_scales.copy()
        if mean.any():
            self.packed[matrix].mean = self._context.constant(mean)

    def _pack(self, matrix: Matrix) -> None:
        packed = self.packed[matrix]
        if packed.storage == STORAGE[INTEGER]:
            self._pack_integers(matrix)
            return
        if packed.storage == STORAGE[FP8]:
            self._pack_fp8(matrix)
            return
        column_gain = np.reciprocal(self.input_scales[matrix]) if matrix in self.input_scales else None
        for is_up, parts in _panel_sources(matrix):
            self._pack_rows(packed, parts, column_gain, is_up=is_up)

    def _pack_integers(self, matrix: Matrix) -> None:
        packed = self.packed[matrix]
        for is_up, parts in _panel_sources(matrix):
            for first_row, pieces in _slices(parts):
                rows = [self._weights.read_integers(part, part_rows) for part, part_rows in pieces]
                pack_integer_rows(self._context, packed, rows, first_row, is_up=is_up)

    def _pack_fp8(self, matrix: Matrix) -> None:
        group_size = self._context.fp8_group_size
        for is_up, parts in _panel_sources(matrix):
            for first_row, pieces in _slices(parts):
                rows = [self._weights.read_quantized(part, part_rows, group_size) for part, part_rows in pieces]
                pack_fp8_rows(self._context, self.packed[matrix], rows, first_row, is_up=is_up)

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
        for first_row, rows_by_part in _slices(parts):
            pieces = [self._weights.read(part, rows) for part, rows in rows_by_part]
            if len({piece.dtype for piece in pieces}) > 1:
                pieces = [widen(piece) for piece in pieces]
            yield first_row, pieces[0] if len(pieces) == 1 else np.concatenate(pieces)


def pack_integer_rows(
    context: NativeContext, packed: Any, pieces: list[IntegerRows], first_row: int, *, is_up: bool
) -> None:
    """Stores the pieces, one after the other, as the packed matrix's rows from `first_row` on."""
    arrays = {}
    for name, field_pieces in zip(IntegerRows._fields, zip(*pieces, strict=True), strict=True):
        if field_pieces[0] is not None:
            arrays[name] = np.ascontiguousarray(np.concatenate(field_pieces))
    addresses = {name: array.ctypes.data for name, array in arrays.items()}
    source = structs.IntegerRows(**addresses, first_row=first_row, num_rows=len(arrays["codes"]), is_up=is_up)
    context.library.engine_pack_integers(context.handle, packed, source)


def pack_fp8_rows(
    context: NativeContext, packed: Any, pieces: list[QuantizedRows], first_row: int, *, is_up: bool
) -> None:
    """Stores the pieces, one after the other, as the packed FP8 matrix's rows from `first_row` on."""
    codes = np.ascontiguousarray(np.concatenate([piece.codes for piece in pieces]))
    scales = np.ascontiguousarray(np.concatenate([piece.scales for piece in pieces]))
    source = structs.SourceRows(
        data=codes.ctypes.data,
        scales=scales.ctypes.data,
        storage=STORAGE[FP8],
        first_row=first_row,
        num_rows=len(codes),
        is_up=is_up,
    )
    context.library.engine_pack(context.handle, packed, source)


def _panel_sources(matrix: Matrix) -> list[tuple[bool, tuple[Tensor, ...]]]:
    """Returns the stacks of parts that are packed separately, each with whether it is a gated matrix's up half."""
    if not matrix.gated:
        return [(False, matrix.parts)]
    gate, up = matrix.parts
    return [(False, (gate,)), (True, (up,))]


def _slices(parts: tuple[Tensor, ...]) -> Iterator[tuple[int, list[tuple[Tensor, range]]]]:
    """Cuts the stacked parts into slices. Yields the first row of each, and which rows of which parts it has."""
    total_rows = sum(part.shape[0] for part in parts)
    columns = parts[0].shape[1]
    slice_rows = max(_SLICE_WEIGHTS // columns // _SLICE_ROW_MULTIPLE, 1) * _SLICE_ROW_MULTIPLE
    for first_row in range(0, total_rows, slice_rows):
        pieces = []
        start = first_row  # relative to the current part
        for part in parts:
            rows_in_part = range(max(start, 0), min(start + slice_rows, part.shape[0]))
            if rows_in_part:
                pieces.append((part, rows_in_part))
            start -= part.shape[0]
        yield first_row, pieces

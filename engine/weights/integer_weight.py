"""The part that all integer formats share: cutting a rank's shard out of a matrix, and dequantising it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine.config import EngineError
from engine.program.weights import INTEGER, INTEGER_BLOCK, IntegerFormat, IntegerRows, StoredFormat


class IntegerWeight(ABC):
    """A matrix, or a stack of matrices, in an IntegerFormat. A subclass only has to unpack whole rows."""

    def __init__(self, path: Path, shape: tuple[int, ...], integers: IntegerFormat) -> None:
        self.path = path
        self.shape = shape
        self.integers = integers

    @abstractmethod
    def unpack_rows(self, rows: range) -> IntegerRows:
        """Returns consecutive rows with all of their columns. In a stack, rows count on from one matrix to the next."""

    def stored_format(self, columns: range) -> StoredFormat:
        """A shard that starts within a group gets smaller groups, which repeat the parameters of the stored ones."""
        integers = self.integers
        is_whole = len(columns) == self.shape[-1]
        if columns.start // integers.group_size == columns[-1] // integers.group_size and not integers.sub_group_size:
            group_size = math.ceil(len(columns) / INTEGER_BLOCK) * INTEGER_BLOCK  # one group covers the shard
        else:
            group_size = math.gcd(integers.group_size, columns.start)
        if group_size % INTEGER_BLOCK or (integers.column_order and not is_whole):
            return StoredFormat(INTEGER)
        return StoredFormat(INTEGER, integers=integers._replace(group_size=group_size))

    def read_integers(self, ranges: Sequence[range]) -> IntegerRows:
        """Returns a slice in the format that `stored_format` gives for its columns."""
        columns, stored = ranges[-1], self.integers
        shard_format = self.stored_format(columns).integers
        assert shard_format, "this shard can only be read dequantised"
        rows = self._whole_rows(ranges)
        groups = np.arange(columns.start, columns.stop, shard_format.group_size) // stored.group_size
        sub_group_size = stored.sub_group_size or 1
        sub_groups = slice(columns.start // sub_group_size, math.ceil(columns.stop / sub_group_size))
        return IntegerRows(
            codes=rows.codes[:, columns.start : columns.stop],
            scales=rows.scales[:, groups],
            zero_points=_select_columns(rows.zero_points, groups),
            minimums=_select_columns(rows.minimums, groups),
            sub_scales=_select_columns(rows.sub_scales, sub_groups),
            sub_minimums=_select_columns(rows.sub_minimums, sub_groups),
        )

    def read(self, ranges: Sequence[range]) -> NDArray[np.float32]:
        values = dequantize(self.integers, self._whole_rows(ranges))[:, ranges[-1].start : ranges[-1].stop]
        return np.ascontiguousarray(values).reshape([len(indices) for indices in ranges])

    def _whole_rows(self, ranges: Sequence[range]) -> IntegerRows:
        *stack, rows, _ = ranges
        first_row = stack[0].start * self.shape[-2] if stack else 0
        unpacked = self.unpack_rows(range(first_row + rows.start, first_row + rows[-1] + 1))
        for factors in unpacked.scales, unpacked.minimums:
            if factors is not None and not np.isfinite(factors).all():
                raise EngineError(f"{self.path} is damaged: a quantised matrix has a scale that is not finite")
        return select_rows(unpacked, slice(None, None, rows.step))


def select_rows(rows: IntegerRows, selection: slice | NDArray[np.integer]) -> IntegerRows:
    fields: list[Any] = [None if field is None else field[selection] for field in rows]
    return IntegerRows(*fields)


def dequantize(integers: IntegerFormat, rows: IntegerRows) -> NDArray[np.float32]:
    """Applies IntegerFormat's formula, and puts the columns in their original order."""

    def for_each_column(values: NDArray[Any], size: int = integers.group_size) -> NDArray[Any]:
        return np.repeat(values, size, axis=1)[:, : rows.codes.shape[1]]

    values = (np.frombuffer(integers.levels, np.uint8)[rows.codes] if integers.levels else rows.codes).astype(
        np.float32
    )
    values -= (integers.zero_point or 0) if rows.zero_points is None else for_each_column(rows.zero_points)
    values *= for_each_column(rows.scales)
    if rows.sub_scales is not None:
        values *= for_each_column(rows.sub_scales, integers.sub_group_size)
    if rows.minimums is not None:
        factors = 1 if rows.sub_minimums is None else for_each_column(rows.sub_minimums, integers.sub_group_size)
        values -= for_each_column(rows.minimums) * factors
    if integers.column_order:
        values = values[:, np.argsort(np.frombuffer(integers.column_order, np.int32))]
    return values


def unpack_words(words: NDArray[Any], bits: int) -> NDArray[np.uint8]:
    """Splits each integer of a matrix into codes of 4 or 8 bits, from the lowest bits up. The rows get longer."""
    packed = np.ascontiguousarray(words).view(np.uint8)
    if bits == 8:
        return packed
    return np.stack([packed & 15, packed >> 4], axis=-1).reshape(len(packed), -1)


def column_order_of(group_indices: NDArray[Any], group_size: int, name: str) -> bytes | None:
    """Returns the column order of a quantiser that states each column's group, or None if that is the usual order."""
    usual_groups = np.arange(len(group_indices)) // group_size
    if np.array_equal(group_indices, usual_groups):
        return None
    order = np.argsort(group_indices, kind="stable")
    if not np.array_equal(group_indices[order], usual_groups):
        raise EngineError(f"{name} does not put {group_size} columns into each group; the checkpoint is damaged")
    return order.astype(np.int32).tobytes()


def in_column_order(codes: NDArray[np.uint8], integers: IntegerFormat) -> NDArray[np.uint8]:
    """Reorders the columns of codes that are stored in the matrix's own order, so that each group is consecutive."""
    return codes[:, np.frombuffer(integers.column_order, np.int32)] if integers.column_order else codes


def _select_columns(values: NDArray[Any] | None, columns: slice | NDArray[np.integer]) -> NDArray[Any] | None:
    return None if values is None else values[:, columns]

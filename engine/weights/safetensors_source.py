"""The WeightSource of a checkpoint in safetensors files, with plain or block-FP8 matrices."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine.config import EngineError
from engine.program.ops import Tensor
from engine.program.weights import FP8_VALUES, QuantizedRows, StoredFormat, WeightSource, widen
from engine.weights.block_fp8 import SCALES_SUFFIX, BlockFp8
from engine.weights.checkpoint import Checkpoint
from engine.weights.safetensors_files import FLOAT_DTYPES, FP8_DTYPE, list_tensors, sample_digest

_HEAD = "lm_head.weight"
_REDUNDANT_SUFFIXES = (_HEAD, "rotary_emb.inv_freq")  # a copy of a tied head, and a buffer that the config implies
_COMPARED_VALUES = 1 << 20  # how many values of the head and the embedding are in memory at a time


class SafetensorsSource(WeightSource):
    """Checks the name, shape and dtype of every needed tensor when it is created, before any is read."""

    def __init__(self, checkpoint: Checkpoint, needed: Sequence[Tensor], quantization: BlockFp8 | None = None) -> None:
        self._stored = list_tensors(checkpoint)
        self._quantized: dict[str, BlockFp8] = {}  # by the name of each needed matrix that is quantised
        expected_shapes = {tensor.name: tensor.stored_shape for tensor in needed}
        for name, shape in list(expected_shapes.items()):
            if (
                quantization
                and name in self._stored
                and len(shape) == 2
                and quantization.applies_to(self._stored[name])
            ):
                self._quantized[name] = quantization
                expected_shapes[name + SCALES_SUFFIX] = quantization.scales_shape(shape)

        missing = [name for name in expected_shapes if name not in self._stored]
        if missing:
            others = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
            raise EngineError(f"{checkpoint.name} lacks the tensor {missing[0]}{others}, which config.json calls for")
        for name, expected_shape in expected_shapes.items():
            self._check(name, expected_shape)

    def stored_format(self, tensor: Tensor) -> StoredFormat:
        if tensor.name in self._quantized:
            return self._quantized[tensor.name].stored_format
        return StoredFormat(FLOAT_DTYPES[self._stored[tensor.name].dtype])

    def read(self, tensor: Tensor, rows: range | None = None) -> NDArray[Any]:
        ranges = _stored_ranges(tensor, rows)
        if tensor.stack:
            (values,) = self._stored[tensor.name].read([tensor.stack.indices, *ranges])
        else:
            values = self._stored[tensor.name].read(ranges)
        if (tensor.scale, tensor.offset) != (1, 0):
            values = widen(values) * np.float32(tensor.scale) + np.float32(tensor.offset)
        if tensor.name in self._quantized:
            values = FP8_VALUES[values] * self._read_scales(tensor.name, ranges)
        return np.ascontiguousarray(values.T) if tensor.transposed else values

    def read_quantized(self, tensor: Tensor, rows: range, group_size: int) -> QuantizedRows:
        ranges = _stored_ranges(tensor, rows)
        codes = self._stored[tensor.name].read(ranges)
        column_axis = 0 if tensor.transposed else 1
        ranges[column_axis] = ranges[column_axis][::group_size]
        scales = self._read_scales(tensor.name, ranges)
        return QuantizedRows(codes.T, scales.T) if tensor.transposed else QuantizedRows(codes, scales)

    def warn_of_unused(self, used_names: Collection[str], ignored_prefixes: tuple[str, ...]) -> None:
        """Logs a warning if the files hold tensors that the model does not read, which suggests a wrong config."""
        unused = []
        for name in sorted(self._stored):
            is_expected = name.endswith(_REDUNDANT_SUFFIXES) or name.startswith(ignored_prefixes)
            if name.removesuffix(SCALES_SUFFIX) not in used_names and not is_expected:
                unused.append(name)
        if unused:
            logging.getLogger("engine").warning("config.json leaves %d tensor(s) unused: %s", len(unused), unused[:3])

    def digest(self) -> str:
        return sample_digest(self._stored)

    def stored_head_differs(self, embedding: Tensor) -> bool:
        """Returns whether the files hold an `lm_head.weight` that differs from this rank's rows of the embedding."""
        if _HEAD not in self._stored:
            return False
        stored = self._stored[_HEAD]
        if stored.shape != embedding.stored_shape or stored.dtype not in FLOAT_DTYPES:
            return True  # loading it as the head then says what is wrong with it
        head, (num_rows, width) = replace(embedding, name=_HEAD), embedding.shape
        rows_at_a_time = max(_COMPARED_VALUES // width, 1)
        for start in range(0, num_rows, rows_at_a_time):
            rows = range(start, start + rows_at_a_time)
            head_rows, embedding_rows = self.read(head, rows), self.read(embedding, rows)
            if head_rows.dtype != embedding_rows.dtype:
                head_rows, embedding_rows = widen(head_rows), widen(embedding_rows)
            if not np.array_equal(head_rows, embedding_rows):
                return True
        return False

    def _check(self, name: str, expected_shape: tuple[int, ...]) -> None:
        stored = self._stored[name]
        if stored.shape != expected_shape:
            raise EngineError(
                f"{stored.path}: {name} has shape {stored.shape}, but config.json implies {expected_shape}"
            )
        if stored.dtype not in FLOAT_DTYPES and name not in self._quantized:
            raise EngineError(
                f"{stored.path}: {name} is {stored.dtype}; expected one of {', '.join(FLOAT_DTYPES)}, "
                f"or a matrix of {FP8_DTYPE} with a quantization_config that gives its weight_block_size"
            )

    def _read_scales(self, name: str, ranges: Sequence[range]) -> NDArray[np.float32]:
        return self._quantized[name].read_scales(self._stored[name + SCALES_SUFFIX], ranges)


def _stored_ranges(tensor: Tensor, rows: range | None) -> list[range]:
    """Returns the slice of the stored tensor that holds these rows of the rank's shard."""
    ranges = [shard.indices for shard in tensor.shards]
    if rows is not None:
        row_axis = 1 if tensor.transposed else 0
        ranges[row_axis] = ranges[row_axis][rows.start : rows.stop]
    return ranges

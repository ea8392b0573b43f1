"""The WeightSource of a checkpoint. It gives a rank its shards of the weights, whichever way they are stored."""

import logging
import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine.config import EngineError, JsonConfig
from engine.program.ops import Tensor
from engine.program.weights import INTEGER, IntegerRows, QuantizedRows, StoredFormat, TensorNames, WeightSource, widen
from engine.weights.fingerprint import files_fingerprint
from engine.weights.fp8 import Fp8Weight
from engine.weights.integer_weight import IntegerWeight
from engine.weights.safetensors_files import FLOAT_DTYPES, FP8_DTYPE, StoredTensor
from engine.weights.stored import StoredWeight, WeightFiles

_HEAD = "lm_head.weight"
_REDUNDANT_SUFFIXES = (_HEAD, "rotary_emb.inv_freq")  # a copy of a tied head, and a buffer that the config implies
_COMPARED_VALUES = 1 << 20  # how many values of the head and the embedding are in memory at a time


class CheckpointWeights(WeightSource):
    """Checks the name, shape and dtype of every needed tensor when it is created, before any is read."""

    def __init__(self, model_name: str, files: WeightFiles, config: JsonConfig, needed: Sequence[Tensor]) -> None:
        """`config` is the model's config, with which `files` was opened."""
        self._arrays = files.arrays
        self._config = config
        self._stored = dict(files.weights)
        needed_by_name = {tensor.name: tensor for tensor in needed}
        missing = [name for name in needed_by_name if name not in self._stored]
        if missing:
            others = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
            raise EngineError(f"{model_name} lacks the tensor {missing[0]}{others}, which config.json calls for")
        for tensor in needed_by_name.values():
            self._stored[tensor.name] = _checked(self._stored[tensor.name], tensor)

    def stored_format(self, tensor: Tensor) -> StoredFormat:
        stored = self._stored[tensor.name]
        if isinstance(stored, StoredTensor):
            return StoredFormat(FLOAT_DTYPES[stored.dtype])
        stored_format = stored.stored_format(tensor.shards[-1].indices)
        if stored_format.dtype == INTEGER and tensor.transposed:  # its groups would run down the columns
            return StoredFormat(INTEGER)
        return stored_format

    def read(self, tensor: Tensor, rows: range | None = None) -> NDArray[Any]:
        values = self._stored[tensor.name].read(_stored_ranges(tensor, rows))
        if tensor.stack:
            (values,) = values
        if (tensor.scale, tensor.offset) != (1, 0):
            values = widen(values) * np.float32(tensor.scale) + np.float32(tensor.offset)
        return np.ascontiguousarray(values.T) if tensor.transposed else values

    def read_quantized(self, tensor: Tensor, rows: range, group_size: int) -> QuantizedRows:
        stored = self._stored[tensor.name]
        assert isinstance(stored, Fp8Weight)
        ranges = _stored_ranges(tensor, rows)
        codes = stored.codes.read(ranges)
        column_axis = 0 if tensor.transposed else 1
        ranges[column_axis] = ranges[column_axis][::group_size]
        scales = stored.read_scales(ranges)
        return QuantizedRows(codes.T, scales.T) if tensor.transposed else QuantizedRows(codes, scales)

    def read_integers(self, tensor: Tensor, rows: range) -> IntegerRows:
        stored = self._stored[tensor.name]
        assert isinstance(stored, IntegerWeight)
        return stored.read_integers(_stored_ranges(tensor, rows))

    def fingerprint(self) -> str:
        """The config is included because it says how the files are quantised, and how their tensors are named."""
        return files_fingerprint(self._arrays) + repr(self._config.values)

    def check_unused(self, used_names: Collection[str], names: TensorNames, *, is_error: bool) -> None:
        """Warns or raises if the files hold tensors that the model does not read, which suggests a wrong config."""
        unused = []
        for name in sorted(self._stored):
            is_expected = name in used_names or name.endswith(_REDUNDANT_SUFFIXES) or names.may_be_unused(name)
            if not is_expected and not self._is_zero_bias(name):
                unused.append(name)
        if unused and is_error:
            raise EngineError(
                f"{self._stored[unused[0]].path} has {len(unused)} tensor(s) that the engine would ignore, such as "
                f"{unused[0]}; the file is damaged, or holds a variant of its architecture that is not supported"
            )
        if unused:
            logging.getLogger("engine").warning("config.json leaves %d tensor(s) unused: %s", len(unused), unused[:3])

    def stored_head_differs(self, embedding: Tensor) -> bool:
        """Returns whether the files hold an `lm_head.weight` that differs from this rank's rows of the embedding."""
        if _HEAD not in self._stored:
            return False
        stored = self._stored[_HEAD]
        is_float = isinstance(stored, StoredTensor) and stored.dtype in FLOAT_DTYPES
        if stored.shape != embedding.stored_shape or not is_float:
            return True  # loading it as the head dequantises it, or says what is wrong with it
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

    def _is_zero_bias(self, name: str) -> bool:
        """AutoGPTQ gives every projection a bias, which is all zeros if the model has none."""
        stored = self._stored[name]
        if not name.endswith(".bias") or not isinstance(stored, StoredTensor) or stored.dtype not in FLOAT_DTYPES:
            return False
        return len(stored.shape) == 1 and stored.shape[0] > 0 and not stored.read_all().any()


def _checked(stored: StoredWeight, tensor: Tensor) -> StoredWeight:
    """Returns the stored weight in the shape in which `tensor` reads it."""
    expected_shape = tensor.stored_shape
    if tensor.kernel_shape:
        assert math.prod(tensor.kernel_shape) == expected_shape[-1]
        expected_shape = (*expected_shape[:-1], *tensor.kernel_shape)
    if stored.shape != expected_shape:
        raise EngineError(
            f"{stored.path}: {tensor.name} has shape {stored.shape}, but config.json implies {expected_shape}"
        )
    if not isinstance(stored, StoredTensor):
        return stored
    if stored.dtype not in FLOAT_DTYPES:
        raise EngineError(
            f"{stored.path}: {tensor.name} is {stored.dtype}; expected one of {', '.join(FLOAT_DTYPES)}, or a matrix "
            f"that quantization_config describes, such as one of {FP8_DTYPE} with its weight_block_size"
        )
    return stored.reshaped(*tensor.stored_shape)


def _stored_ranges(tensor: Tensor, rows: range | None) -> list[range]:
    """Returns the slice of the stored tensor that holds these rows of the rank's shard."""
    ranges = [shard.indices for shard in tensor.shards]
    if rows is not None:
        row_axis = 1 if tensor.transposed else 0
        ranges[row_axis] = ranges[row_axis][rows.start : rows.stop]
    return [tensor.stack.indices, *ranges] if tensor.stack else ranges

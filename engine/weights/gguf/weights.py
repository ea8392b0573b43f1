"""Presents a GGUF file's tensors under the names, and in the order of rows, that transformers uses."""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine.config import EngineError, JsonConfig
from engine.config.moe import MAX_EXPERTS
from engine.program.weights import ARRAY_TYPES, IntegerRows, StoredFormat, widen
from engine.weights.gguf.architectures import Architecture
from engine.weights.gguf.blocks import BLOCK_TYPES, FLOAT_TYPES
from engine.weights.gguf.tensors import GgufTensor
from engine.weights.integer_weight import IntegerWeight
from engine.weights.stored import EncodedWeight

_TENSOR_NAME = re.compile(r"(?:blk\.(?P<layer>\d+)\.)?(?P<module>\w+)\.(?P<kind>weight|bias)")
# RoPE's factors become part of the config, and a stack of up projections may be joined to the stack of gates.
_READ_ELSEWHERE = ("rope_freqs", "rope_factors_short", "rope_factors_long", "ffn_up_exps")
_HEAD_COUNT_KEYS = {"attn_q": "num_attention_heads", "attn_k": "num_key_value_heads"}

RowReader = Callable[[range], NDArray[np.uint8]]  # returns the bytes of consecutive rows


class _BlockWeight(IntegerWeight):
    def __init__(self, tensor: GgufTensor, shape: tuple[int, ...], read_rows: RowReader) -> None:
        self._block_type = BLOCK_TYPES[tensor.type]
        self._read_rows = read_rows
        super().__init__(tensor.data.path, shape, self._block_type.integers)

    def unpack_rows(self, rows: range) -> IntegerRows:
        return self._block_type.unpack(self._read_rows(rows))


@dataclass(frozen=True)
class _FloatWeight:
    path: Path
    shape: tuple[int, ...]
    dtype: str
    read_rows: RowReader
    offset: float = 0  # is added to each stored value

    def stored_format(self, columns: range) -> StoredFormat:
        return StoredFormat(self.dtype)

    def read(self, ranges: Sequence[range]) -> NDArray[Any]:
        if len(ranges) == 1:
            rows, columns = ranges[0], range(1)
        else:
            *stack, rows, columns = ranges
            first_row = stack[0].start * self.shape[-2] if stack else 0
            rows = range(first_row + rows.start, first_row + rows.stop)
        values = self.read_rows(rows).view(ARRAY_TYPES[self.dtype])[:, columns.start : columns.stop]
        values = np.ascontiguousarray(values).reshape([len(indices) for indices in ranges])
        return widen(values) + np.float32(self.offset) if self.offset else values


def check_norms(tensors: Mapping[str, GgufTensor]) -> None:
    """Finds the holes of an unfinished download. Norms are small, lie all over the file, and are never all zeros."""
    for name, tensor in tensors.items():
        if name.endswith("norm.weight") and not any(read_vector(tensor)):
            raise EngineError(f"{tensor.data.path} is damaged: {name} holds only zeros; download it again")


def read_vector(tensor: GgufTensor) -> list[float]:
    if len(tensor.shape) != 1:
        raise EngineError(f"{tensor.data.path} has a tensor of shape {tensor.shape} where a vector is expected")
    values: list[float] = widen(_weight(tensor).read([range(tensor.shape[0])])).tolist()
    return values


def hugging_face_weights(
    tensors: Mapping[str, GgufTensor], architecture: Architecture, config: JsonConfig
) -> dict[str, EncodedWeight]:
    """A tensor that the architecture does not know keeps its name, and so is refused as unused."""
    weights: dict[str, EncodedWeight] = {}
    for name, tensor in tensors.items():
        match = _TENSOR_NAME.fullmatch(name)
        if not match or match["module"] not in architecture.modules:
            if not match or match["module"] not in _READ_ELSEWHERE:
                weights[name] = _weight(tensor)
            continue
        module, target = match["module"], architecture.modules[match["module"]]
        target = f"{target}.{match['kind']}"
        if match["layer"]:
            target = f"model.layers.{match['layer']}.{target}"

        if "{expert}" in target:
            weights |= {target.format(expert=index): expert for index, expert in enumerate(_each_expert(tensor))}
        elif module == "ffn_gate_exps":  # the up projection has no name of its own, and follows each expert's gate
            weights[target] = _gate_and_up_stack(tensor, tensors.get(name.replace("gate", "up")))
        elif module in _HEAD_COUNT_KEYS and architecture.interleaves_rope:
            weights[target] = _weight(tensor, read_rows=_rope_halves(tensor, config.integer(_HEAD_COUNT_KEYS[module])))
        else:
            weights[target] = _weight(tensor, offset=-architecture.norm_offset if module.endswith("norm") else 0)
    return weights


def _weight(
    tensor: GgufTensor, shape: tuple[int, ...] | None = None, read_rows: RowReader | None = None, offset: float = 0
) -> EncodedWeight:
    shape, read_rows = shape or tensor.shape, read_rows or tensor.data.read_rows
    if tensor.type in FLOAT_TYPES:
        return _FloatWeight(tensor.data.path, shape, FLOAT_TYPES[tensor.type], read_rows, offset)
    return _BlockWeight(tensor, shape, read_rows)


def _each_expert(stack: GgufTensor) -> Iterator[EncodedWeight]:
    num_experts, *shape = stack.shape
    bytes_shape = stack.data.shape[0] // num_experts, stack.data.shape[1]
    for expert in range(min(num_experts, MAX_EXPERTS) if len(shape) == 2 else 0):
        data = stack.data._replace(shape=bytes_shape, offset=stack.data.offset + expert * math.prod(bytes_shape))
        yield _weight(GgufTensor(stack.type, tuple(shape), data))


def _gate_and_up_stack(gates: GgufTensor, ups: GgufTensor | None) -> EncodedWeight:
    """Returns one stack in which each expert has its gate's rows and then its up projection's."""
    if ups is None or (ups.type, ups.shape) != (gates.type, gates.shape) or len(gates.shape) != 3:
        raise EngineError(f"{gates.data.path}: the experts' gate and up projections must have one type and one shape")
    num_experts, size, columns = gates.shape

    def read_rows(rows: range) -> NDArray[np.uint8]:
        expert, row_in_expert = divmod(rows.start, 2 * size)
        is_up, first_row = divmod(row_in_expert, size)
        assert first_row + len(rows) <= size, "a read lies within one projection"
        first_row += expert * size
        return (ups if is_up else gates).data.read_rows(range(first_row, first_row + len(rows)))

    return _weight(gates, (num_experts, 2 * size, columns), read_rows)


def _rope_halves(tensor: GgufTensor, num_heads: int) -> RowReader:
    """llama.cpp's converter makes the two dimensions of each RoPE pair neighbours. This reads them as two halves."""
    head_dim = tensor.shape[0] // num_heads

    def read_rows(rows: range) -> NDArray[np.uint8]:
        head, dimension = np.divmod(np.arange(rows.start, rows.stop), head_dim)
        half, pair = np.divmod(dimension, head_dim // 2)
        whole_heads = tensor.data.read_rows(range(head[0] * head_dim, (head[-1] + 1) * head_dim))
        reordered: NDArray[np.uint8] = whole_heads[(head - head[0]) * head_dim + 2 * pair + half]
        return reordered

    return read_rows

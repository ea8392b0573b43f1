"""Parses the part of a GGUF file's header that follows the metadata: the type, shape and place of each tensor."""

import math
from pathlib import Path
from typing import NamedTuple

from engine.config import EngineError
from engine.weights.gguf.blocks import TensorType, block_size
from engine.weights.gguf.metadata import GgufMetadata, HeaderReader, open_header
from engine.weights.safetensors_files import StoredTensor

_MAX_DIMENSIONS = 4
_DEFAULT_ALIGNMENT = 32
_TYPE_NUMBERS = frozenset(TensorType)


class GgufTensor(NamedTuple):
    type: TensorType
    shape: tuple[int, ...]  # with the dimension whose elements are neighbours last, as NumPy orders them
    data: StoredTensor  # bytes, with a row for each row of the tensor. In a vector, each element is a row.


def read_tensors(path: Path, metadata: GgufMetadata) -> dict[str, GgufTensor]:
    """Lists the tensors of the file from which `metadata` was read."""
    with open_header(path, metadata.end) as reader:
        return _TensorListParser(path, reader).parse(metadata)


class _TensorListParser:
    """Raises ValueError for anything that is wrong with the file."""

    def __init__(self, path: Path, reader: HeaderReader) -> None:
        self._path = path
        self._reader = reader

    def parse(self, metadata: GgufMetadata) -> dict[str, GgufTensor]:
        entries = [self._tensor_entry() for _ in range(metadata.num_tensors)]
        alignment = metadata.values.get("general.alignment", _DEFAULT_ALIGNMENT)
        if not isinstance(alignment, int) or alignment < 1:
            raise ValueError(f"general.alignment is {alignment!r:.80}")
        data_start = self._reader.position + -self._reader.position % alignment
        tensors = {name: self._tensor(name, shape, kind, data_start + offset) for name, shape, kind, offset in entries}
        if len(tensors) < len(entries):
            raise ValueError("two of its tensors have the same name")
        self._check_layout(tensors, data_start, alignment)
        return tensors

    def _check_layout(self, tensors: dict[str, GgufTensor], data_start: int, alignment: int) -> None:
        """The tensors must fill the rest of the file. GGUF has no checksum, but this shows a wrong type or offset."""
        position = data_start
        for name, tensor in sorted(tensors.items(), key=lambda entry: entry[1].data.offset):
            if tensor.data.offset != position:
                raise ValueError(f"the tensor {name!r:.80} does not start where the previous one ends")
            position += math.prod(tensor.data.shape)
            position += -position % alignment
        if self._reader.file_size > position:
            raise ValueError(f"it has {self._reader.file_size - position} bytes after its last tensor")

    def _tensor_entry(self) -> tuple[str, tuple[int, ...], TensorType, int]:
        name, num_dimensions = self._reader.string(), self._reader.number("I")
        if not 1 <= num_dimensions <= _MAX_DIMENSIONS:
            raise ValueError(f"the tensor {name!r:.80} has {num_dimensions} dimensions")
        shape = tuple(reversed(self._reader.numbers("Q", num_dimensions)))
        return name, shape, self._tensor_type(name), self._reader.number("Q")

    def _tensor_type(self, name: str) -> TensorType:
        number = self._reader.number("I")
        if number in _TYPE_NUMBERS:
            return TensorType(number)
        from gguf import GGMLQuantizationType  # slow to import, and needed only for the names of the other types

        raise EngineError(
            f"{self._path}: {name} has the type {GGMLQuantizationType(number).name}, but the engine reads only "
            f"{', '.join(kind.name for kind in TensorType)}; use another quantisation of this model"
        )

    def _tensor(self, name: str, shape: tuple[int, ...], kind: TensorType, offset: int) -> GgufTensor:
        block_length, block_bytes = block_size(kind)
        row_length = shape[-1] if len(shape) > 1 else 1
        if 0 in shape or row_length % block_length:
            raise ValueError(f"the tensor {name!r:.80} has shape {shape}, which is impossible for {kind.name}")
        bytes_shape = math.prod(shape) // row_length, row_length // block_length * block_bytes
        if offset + math.prod(bytes_shape) > self._reader.file_size:
            raise ValueError(f"it is truncated before the end of the tensor {name!r:.80}")
        return GgufTensor(kind, shape, StoredTensor(self._path, bytes_shape, "U8", offset))

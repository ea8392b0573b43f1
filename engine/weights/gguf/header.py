"""Parses the header of a GGUF file: its metadata, and the type, shape and place of each tensor.

The `gguf` package defines the format's types and sizes. Its reader is not used, because it creates NumPy arrays for
each string, which takes seconds for a vocabulary, and because it trusts the counts in a damaged file.
"""

import math
import mmap
import struct
from pathlib import Path
from typing import Any, NamedTuple

from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFValueType

from engine.config import EngineError
from engine.weights.safetensors_files import StoredTensor

_VERSIONS = (2, 3)
_MAX_DIMENSIONS = 4
_MAX_ARRAY_LENGTH = 1 << 24  # far more than any vocabulary has tokens or merges
_STRING_LENGTH = struct.Struct("<Q")
_TRUNCATED_HEADER = "it is truncated within its header"
_STRUCT_CODES = {
    GGUFValueType.UINT8: "B",
    GGUFValueType.INT8: "b",
    GGUFValueType.UINT16: "H",
    GGUFValueType.INT16: "h",
    GGUFValueType.UINT32: "I",
    GGUFValueType.INT32: "i",
    GGUFValueType.UINT64: "Q",
    GGUFValueType.INT64: "q",
    GGUFValueType.FLOAT32: "f",
    GGUFValueType.FLOAT64: "d",
    GGUFValueType.BOOL: "?",
}


class GgufTensor(NamedTuple):
    type: GGMLQuantizationType
    shape: tuple[int, ...]  # with the dimension whose elements are neighbours last, as NumPy orders them
    data: StoredTensor  # bytes, with a row for each row of the tensor. In a vector, each element is a row.


class GgufHeader(NamedTuple):
    metadata: dict[str, Any]
    tensors: dict[str, GgufTensor]


def read_header(path: Path) -> GgufHeader:
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as contents:
            return _HeaderParser(path, contents).parse()
    except (OSError, ValueError) as error:
        raise EngineError(f"{path} cannot be read as a GGUF file: {error}; download it again") from None


class _HeaderParser:
    """Raises ValueError for anything that is wrong with the file."""

    def __init__(self, path: Path, contents: mmap.mmap) -> None:
        self._path = path
        self._contents = contents
        self._position = 0

    def parse(self) -> GgufHeader:
        if self._bytes(4) != b"GGUF":
            raise ValueError('it does not start with "GGUF"')
        version = self._number("I")
        if version not in _VERSIONS:
            raise ValueError(f"its version is {version}, but only little-endian files of versions 2 and 3 are read")
        num_tensors, num_keys = self._count(), self._count()
        metadata = {self._string(): self._value(GGUFValueType(self._number("I"))) for _ in range(num_keys)}
        entries = [self._tensor_entry() for _ in range(num_tensors)]

        alignment = metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
        if not isinstance(alignment, int) or alignment < 1:
            raise ValueError(f"general.alignment is {alignment!r:.80}")
        data_start = self._position + -self._position % alignment
        tensors = {name: self._tensor(name, shape, kind, data_start + offset) for name, shape, kind, offset in entries}
        if len(tensors) < len(entries):
            raise ValueError("two of its tensors have the same name")
        self._check_layout(tensors, data_start, alignment)
        return GgufHeader(metadata, tensors)

    def _check_layout(self, tensors: dict[str, GgufTensor], data_start: int, alignment: int) -> None:
        """The tensors must fill the rest of the file. GGUF has no checksum, but this shows a wrong type or offset."""
        position = data_start
        for name, tensor in sorted(tensors.items(), key=lambda entry: entry[1].data.offset):
            if tensor.data.offset != position:
                raise ValueError(f"the tensor {name!r:.80} does not start where the previous one ends")
            position += math.prod(tensor.data.shape)
            position += -position % alignment
        if len(self._contents) > position:
            raise ValueError(f"it has {len(self._contents) - position} bytes after its last tensor")

    def _tensor_entry(self) -> tuple[str, tuple[int, ...], GGMLQuantizationType, int]:
        name, num_dimensions = self._string(), self._number("I")
        if not 1 <= num_dimensions <= _MAX_DIMENSIONS:
            raise ValueError(f"the tensor {name!r:.80} has {num_dimensions} dimensions")
        shape = tuple(reversed(self._numbers("Q", num_dimensions)))
        return name, shape, GGMLQuantizationType(self._number("I")), self._number("Q")

    def _tensor(self, name: str, shape: tuple[int, ...], kind: GGMLQuantizationType, offset: int) -> GgufTensor:
        block_size, block_bytes = GGML_QUANT_SIZES[kind]
        row_length = shape[-1] if len(shape) > 1 else 1
        if 0 in shape or row_length % block_size:
            raise ValueError(f"the tensor {name!r:.80} has shape {shape}, which is impossible for {kind.name}")
        bytes_shape = math.prod(shape) // row_length, row_length // block_size * block_bytes
        if offset + math.prod(bytes_shape) > len(self._contents):
            raise ValueError(f"it is truncated before the end of the tensor {name!r:.80}")
        return GgufTensor(kind, shape, StoredTensor(self._path, bytes_shape, "U8", offset))

    def _value(self, kind: GGUFValueType) -> Any:
        if kind == GGUFValueType.STRING:
            return self._string()
        if kind != GGUFValueType.ARRAY:
            return self._number(_STRUCT_CODES[kind])
        element_kind, length = GGUFValueType(self._number("I")), self._count()
        if element_kind == GGUFValueType.ARRAY:
            raise ValueError("its metadata has an array of arrays")
        if element_kind == GGUFValueType.STRING:
            return self._strings(length)
        return list(self._numbers(_STRUCT_CODES[element_kind], length))

    def _count(self) -> int:
        count: int = self._number("Q")
        if count > _MAX_ARRAY_LENGTH:
            raise ValueError(f"its header lists {count} entries")
        return count

    def _string(self) -> str:
        return self._strings(1)[0]

    def _strings(self, count: int) -> list[str]:
        """A vocabulary has hundreds of thousands of strings, so this loop calls no other method of the parser."""
        contents, position = self._contents, self._position
        last_start = len(contents) - _STRING_LENGTH.size
        strings = []
        for _ in range(count):
            if position > last_start:
                raise ValueError(_TRUNCATED_HEADER)
            start = position + _STRING_LENGTH.size
            position = start + _STRING_LENGTH.unpack_from(contents, position)[0]
            if position > len(contents):
                raise ValueError(_TRUNCATED_HEADER)
            strings.append(contents[start:position].decode("utf-8", "replace"))
        self._position = position
        return strings

    def _number(self, code: str) -> Any:
        return self._numbers(code, 1)[0]

    def _numbers(self, code: str, count: int) -> tuple[Any, ...]:
        return struct.unpack(f"<{count}{code}", self._bytes(count * struct.calcsize(code)))

    def _bytes(self, count: int) -> bytes:
        start, self._position = self._position, self._position + count
        if self._position > len(self._contents):
            raise ValueError(_TRUNCATED_HEADER)
        return self._contents[start : self._position]

"""Parses the metadata at the start of a GGUF file.

A command builds the tokeniser from it before it imports anything slow, so this module imports neither NumPy nor the
`gguf` package. That package's reader also creates NumPy arrays for each string, which takes seconds for a vocabulary,
and it trusts the counts in a damaged file.
"""

import mmap
import struct
from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from engine.config import EngineError, JsonConfig
from engine.weights.gguf.tokenizer import Vocabulary

_VERSIONS = (2, 3)
_MAX_ARRAY_LENGTH = 1 << 24  # far more than any vocabulary has tokens or merges
_STRING_LENGTH = struct.Struct("<Q")
_TRUNCATED_HEADER = "it is truncated within its header"
# GGUF numbers the types of its values. Those of numbers and booleans are mapped to the `struct` module's codes.
_FLOAT32_TYPE, _STRING_TYPE, _ARRAY_TYPE = 6, 8, 9
_STRUCT_CODES = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}


@dataclass(frozen=True)
class GgufMetadata:
    model_name: str  # what error messages call the file
    values: dict[str, Any]
    num_tensors: int
    end: int  # the position in the file at which the list of tensors starts

    def section(self, prefix: str) -> JsonConfig:
        """Returns the values whose keys start with the prefix, without that prefix."""
        values = {key.removeprefix(prefix): value for key, value in self.values.items() if key.startswith(prefix)}
        return JsonConfig(values, f"{self.model_name}: {prefix.removesuffix('.')}")

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self.section("tokenizer.ggml."))


_preloaded: dict[tuple[Path, str], GgufMetadata] = {}


def preload_metadata(path: Path, model_name: str) -> GgufMetadata:
    """Reads the metadata, and keeps it for the next `read_metadata` of the same file."""
    metadata = read_metadata(path, model_name)
    _preloaded[path.absolute(), model_name] = metadata
    return metadata


def read_metadata(path: Path, model_name: str) -> GgufMetadata:
    preloaded = _preloaded.pop((path.absolute(), model_name), None)
    if preloaded:
        return preloaded
    with open_header(path) as reader:
        if reader.raw_bytes(4) != b"GGUF":
            raise ValueError('it does not start with "GGUF"')
        version = reader.number("I")
        if version not in _VERSIONS:
            raise ValueError(f"its version is {version}, but only little-endian files of versions 2 and 3 are read")
        num_tensors, num_keys = reader.count(), reader.count()
        values = {reader.string(): reader.value() for _ in range(num_keys)}
        return GgufMetadata(model_name, values, num_tensors, reader.position)


@contextmanager
def open_header(path: Path, position: int = 0) -> Iterator["HeaderReader"]:
    """A ValueError that is raised while the file is open is reported as damage to the file."""
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as contents:
            yield HeaderReader(contents, position)
    except EngineError:  # it is a ValueError too, but has a complete message
        raise
    except (OSError, ValueError) as error:
        raise EngineError(f"{path} cannot be read as a GGUF file: {error}; download it again") from None


class HeaderReader:
    """Reads a header's fields one after the other. It raises ValueError for anything that is wrong with them."""

    def __init__(self, contents: mmap.mmap, position: int) -> None:
        self._contents = contents
        self.position = position
        self.file_size = len(contents)

    def value(self) -> Any:
        """Reads a metadata value, which starts with its type."""
        kind = self.number("I")
        if kind == _STRING_TYPE:
            return self.string()
        if kind == _FLOAT32_TYPE:
            return _shortest_decimal(self.number("f"))
        if kind != _ARRAY_TYPE:
            return self.number(_struct_code(kind))
        element_kind, length = self.number("I"), self.count()
        if element_kind == _ARRAY_TYPE:
            raise ValueError("its metadata has an array of arrays")
        if element_kind == _STRING_TYPE:
            return self._strings(length)
        return list(self.numbers(_struct_code(element_kind), length))

    def count(self) -> int:
        count: int = self.number("Q")
        if count > _MAX_ARRAY_LENGTH:
            raise ValueError(f"its header lists {count} entries")
        return count

    def string(self) -> str:
        return self._strings(1)[0]

    def number(self, code: str) -> Any:
        return self.numbers(code, 1)[0]

    def numbers(self, code: str, count: int) -> tuple[Any, ...]:
        return struct.unpack(f"<{count}{code}", self.raw_bytes(count * struct.calcsize(code)))

    def raw_bytes(self, count: int) -> bytes:
        start, self.position = self.position, self.position + count
        if self.position > self.file_size:
            raise ValueError(_TRUNCATED_HEADER)
        return self._contents[start : self.position]

    def _strings(self, count: int) -> list[str]:
        """A vocabulary has hundreds of thousands of strings, so this loop uses only local variables."""
        contents, position, file_size = self._contents, self.position, self.file_size
        read_length, length_bytes = _STRING_LENGTH.unpack_from, _STRING_LENGTH.size
        strings = []
        for _ in range(count):
            start = position + length_bytes
            if start > file_size:
                raise ValueError(_TRUNCATED_HEADER)
            position = start + read_length(contents, position)[0]
            if position > file_size:
                raise ValueError(_TRUNCATED_HEADER)
            strings.append(contents[start:position].decode("utf-8", "replace"))
        self.position = position
        return strings


def _shortest_decimal(float32: float) -> float:
    """Returns the number with the fewest digits that rounds to this float32, such as 1e-05 for 9.99999975e-06.

    That is what config.json had before the conversion, so the file and its folder describe the same model.
    """
    for num_digits in range(1, 10):
        decimal = float(f"{float32:.{num_digits}g}")
        if array("f", [decimal])[0] == float32:
            return decimal
    return float32  # NaN equals nothing


def _struct_code(kind: int) -> str:
    if kind not in _STRUCT_CODES:
        raise ValueError(f"its metadata has a value of the unknown type {kind}")
    return _STRUCT_CODES[kind]

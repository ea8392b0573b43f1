"""The safetensors container: lists the tensors of a single or sharded checkpoint, and reads slices of their bytes."""

import hashlib
import json
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from io import BufferedReader
from itertools import groupby
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from engine.config import EngineError
from engine.program.weights import ARRAY_TYPES
from engine.weights.checkpoint import Checkpoint

FLOAT_DTYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}  # from safetensors' names to the engine's
FP8_DTYPE = "F8_E4M3"
# The NumPy type in which each dtype is read. An FP8 value is read as its byte.
_READ_AS: dict[str, np.dtype[Any]] = {name: ARRAY_TYPES[dtype] for name, dtype in FLOAT_DTYPES.items()} | {
    FP8_DTYPE: np.dtype(np.uint8),
    "U8": np.dtype(np.uint8),
    "I8": np.dtype(np.int8),
    "I32": np.dtype(np.int32),
    "I64": np.dtype(np.int64),
}
_HEADER_LENGTH_BYTES = 8
_DIGEST_SAMPLE_BYTES = 256


class StoredTensor(NamedTuple):
    """An array in a file."""

    path: Path
    shape: tuple[int, ...]
    dtype: str  # as safetensors names it
    offset: int  # of its first byte in the file

    def read(self, ranges: Sequence[range]) -> NDArray[Any]:
        """Returns a slice, given as one range for each dimension. No other bytes are read."""
        dtype = _READ_AS[self.dtype]
        rows, *columns = ranges
        whole_rows_shape = rows[-1] + 1 - rows.start, *self.shape[1:]
        start = self.offset + rows.start * dtype.itemsize * math.prod(self.shape[1:])
        with _opened(self.path) as file:
            if tuple(map(len, ranges)) != whole_rows_shape:  # parts of rows are copied from a temporary map
                mapped = np.memmap(file, dtype, "r", start, whole_rows_shape)
                column_slices = [slice(indices.start, indices.stop, indices.step) for indices in columns]
                return np.array(mapped[:: rows.step, *column_slices])
            values = np.empty(whole_rows_shape, dtype)
            file.seek(start)
            if file.readinto(values.data) < values.nbytes:
                raise EOFError("it was cut short while it was being read")
        return values

    def read_all(self) -> NDArray[Any]:
        size = math.prod(self.shape)
        return np.reshape(self.reshaped(size).read([range(size)]), self.shape)

    def read_rows(self, rows: range) -> NDArray[Any]:
        return self.read([rows, *map(range, self.shape[1:])])

    def reshaped(self, *shape: int) -> "StoredTensor":
        assert math.prod(shape) == math.prod(self.shape)
        return self._replace(shape=shape)


def list_tensors(checkpoint: Checkpoint) -> dict[str, StoredTensor]:
    """Returns all tensors of the checkpoint by name. This downloads the files of a hub model."""
    tensors = {}
    for path in _weight_files(checkpoint):
        tensors.update(read_header(path))
    return tensors


def sample_digest(tensors: Mapping[str, StoredTensor]) -> str:
    """Hashes a few bytes of every tensor. That tells checkpoints of one shape apart, however they are sharded."""
    samples = {}
    for path, tensors_in_file in groupby(tensors.items(), lambda item: item[1].path):
        with _opened(path) as file:
            for name, stored in tensors_in_file:
                half = math.prod(stored.shape) // 2  # as a byte offset, this is within the tensor whatever its dtype
                samples[name] = os.pread(file.fileno(), min(half, _DIGEST_SAMPLE_BYTES), stored.offset + half)
    return hashlib.sha256(b"".join(name.encode() + samples[name] for name in sorted(samples))).hexdigest()[:16]


def _weight_files(checkpoint: Checkpoint) -> list[Path]:
    if single_file := checkpoint.find("model.safetensors"):
        return [single_file]
    index = checkpoint.config("model.safetensors.index.json").section("weight_map")
    names = sorted({index.text(tensor) for tensor in index.values})
    if not names:
        checkpoint.forget_missing_files()
        raise EngineError(
            f"{checkpoint.name} has neither model.safetensors nor an index of shards. "
            "Pickled weights (.bin, .pt, .pdparams) can run code and are never loaded: convert them to safetensors"
        )
    for name in names:
        if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
            raise EngineError(f"{index.source} names {name}, which lies outside the checkpoint")
    return [checkpoint.require(name) for name in names]


def read_header(path: Path) -> dict[str, StoredTensor]:
    """The library validates the file. It is not used for reading, since it maps the file into resident memory."""
    with _opened(path) as file, safe_open(path, "numpy"):
        header_length = int.from_bytes(file.read(_HEADER_LENGTH_BYTES), "little")
        header = json.loads(file.read(header_length))
    data_start = _HEADER_LENGTH_BYTES + header_length
    return {
        name: StoredTensor(path, tuple(entry["shape"]), entry["dtype"], data_start + entry["data_offsets"][0])
        for name, entry in header.items()
        if name != "__metadata__"
    }


@contextmanager
def _opened(path: Path) -> Iterator[BufferedReader]:
    try:
        with path.open("rb") as file:
            yield file
    except (SafetensorError, OSError, EOFError, ValueError) as error:
        raise EngineError(
            f"{path} is truncated, damaged or unreadable ({error}); delete it and download it again"
        ) from None

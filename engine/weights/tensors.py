"""Checks and reads the tensors of single or sharded safetensors files."""

import json
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from io import BufferedReader
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from engine.program.ops import Tensor
from engine.program.weights import ARRAY_TYPES
from engine.spec import EngineError
from engine.weights.checkpoint import Checkpoint

_DTYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_REDUNDANT = ("lm_head.weight", "rotary_emb.inv_freq")  # a tied head's copy; a buffer that the config implies


class _Stored(NamedTuple):
    path: Path
    shape: tuple[int, ...]
    dtype: str
    offset: int


class TensorFiles:
    """Every tensor that a program needs is checked on opening, before any is read."""

    def __init__(self, checkpoint: Checkpoint, needed: Sequence[Tensor]) -> None:
        self._stored = {name: stored for path in _files(checkpoint) for name, stored in _contents(path).items()}
        if missing := [tensor.name for tensor in needed if tensor.name not in self._stored]:
            others = f" and {len(missing) - 1} more" if missing[1:] else ""
            raise EngineError(f"{checkpoint.name} lacks the tensor {missing[0]}{others}, which config.json calls for")
        for tensor in needed:
            path, shape, dtype, _ = self._stored[tensor.name]
            if shape != tensor.shape:
                raise EngineError(f"{path}: {tensor.name} has shape {shape}, but config.json implies {tensor.shape}")
            if dtype not in _DTYPES:
                raise EngineError(f"{path}: {tensor.name} is {dtype}; expected one of {', '.join(_DTYPES)}")
        spare = self._stored.keys() - {tensor.name for tensor in needed}
        if unused := sorted(name for name in spare if not name.endswith(_REDUNDANT)):
            logging.getLogger("engine").warning("config.json leaves %d tensor(s) unused: %s", len(unused), unused[:3])

    def dtype(self, tensor: Tensor) -> str:
        return _DTYPES[self._stored[tensor.name].dtype]

    def read(self, tensor: Tensor, rows: range | None = None) -> NDArray[Any]:
        stored, rows = self._stored[tensor.name], rows or range(tensor.shape[0])
        values = np.empty((len(rows), *tensor.shape[1:]), ARRAY_TYPES[self.dtype(tensor)])
        with _opened(stored.path) as file:
            file.seek(stored.offset + rows.start * values.strides[0])
            if file.readinto(values.data) < values.nbytes:
                raise EOFError("it was cut short while it was being read")
        return values


def _files(checkpoint: Checkpoint) -> list[Path]:
    if single := checkpoint.find("model.safetensors"):
        return [single]
    index = checkpoint.config("model.safetensors.index.json").section("weight_map")
    names = sorted({index.text(tensor) for tensor in index.values})
    if not names:
        raise EngineError(
            f"{checkpoint.name} has neither model.safetensors nor an index of shards. "
            "Pickled weights (.bin, .pt, .pdparams) can run code and are never loaded: convert them to safetensors"
        )
    for name in names:
        if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
            raise EngineError(f"{index.source} names {name}, which lies outside the checkpoint")
    return [checkpoint.require(name) for name in names]


def _contents(path: Path) -> dict[str, _Stored]:
    """The library checks the file, but can only map it, and mapped pages would count as resident memory."""
    with _opened(path) as file, safe_open(path, "numpy"):
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(length))
    return {
        name: _Stored(path, tuple(entry["shape"]), entry["dtype"], 8 + length + entry["data_offsets"][0])
        for name, entry in header.items()
        if name != "__metadata__"
    }


@contextmanager
def _opened(path: Path) -> Iterator[BufferedReader]:
    try:
        with path.open("rb") as file:
            yield file
    except (SafetensorError, OSError, EOFError) as error:
        raise EngineError(
            f"{path} is truncated, damaged or unreadable ({error}); delete it and download it again"
        ) from None

"""Checks and reads the tensors of single or sharded safetensors files."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401 - gives NumPy its bfloat16
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from engine.program.ops import Tensor
from engine.spec import EngineError
from engine.weights.checkpoint import Checkpoint

_DTYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_REDUNDANT = ("lm_head.weight", "rotary_emb.inv_freq")  # a tied head's copy; a buffer that the config implies


class _Stored(NamedTuple):
    path: Path
    shape: tuple[int, ...]
    dtype: str


class TensorFiles:
    """Every tensor that a program needs is checked on opening, before any is read."""

    def __init__(self, checkpoint: Checkpoint, needed: Sequence[Tensor]) -> None:
        self._stored = {name: stored for path in _files(checkpoint) for name, stored in _contents(path).items()}
        if missing := [tensor.name for tensor in needed if tensor.name not in self._stored]:
            others = f" and {len(missing) - 1} more" if missing[1:] else ""
            raise EngineError(f"{checkpoint.name} lacks the tensor {missing[0]}{others}, which config.json calls for")
        for tensor in needed:
            path, shape, dtype = self._stored[tensor.name]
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
        rows = rows or range(tensor.shape[0])
        with _opened(self._stored[tensor.name].path) as file:  # closed each time: mapped pages count as resident
            return np.ascontiguousarray(file.get_slice(tensor.name)[rows.start : rows.stop])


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
    with _opened(path) as file:
        views = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118 - not a dict
        return {name: _Stored(path, tuple(view.get_shape()), view.get_dtype()) for name, view in views.items()}


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "numpy") as file:
            yield file
    except (SafetensorError, OSError) as error:
        raise EngineError(
            f"{path} is truncated, damaged or unreadable ({error}); delete it and download it again"
        ) from None

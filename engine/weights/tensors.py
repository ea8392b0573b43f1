"""Checks and reads the tensors of single or sharded safetensors files."""

import hashlib
import json
import logging
import math
import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from io import BufferedReader
from itertools import groupby
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from engine.config import EngineError, JsonConfig
from engine.config.errors import check_integer
from engine.program.ops import Tensor
from engine.program.weights import ARRAY_TYPES, FP8, FP8_VALUES, widen
from engine.weights.checkpoint import Checkpoint

_DTYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_FP8, _SCALES = "F8_E4M3", "_scale_inv"  # a block-FP8 matrix has a multiplier for each block, under this suffix
_HEAD = "lm_head.weight"
_REDUNDANT = (_HEAD, "rotary_emb.inv_freq")  # a tied head's copy; a buffer that the config implies
_SAMPLE_BYTES = 256
_COMPARED_VALUES = 1 << 20  # of each tensor, at a time

Block = tuple[int, int]


class _Stored(NamedTuple):
    path: Path
    shape: tuple[int, ...]
    dtype: str
    offset: int


def fp8_block(config: JsonConfig) -> Block | None:
    """The rows and columns that share a scale, if the checkpoint is block-FP8. Any other quantised one is refused."""
    if "quantization_config" not in config:
        return None
    section = config.section("quantization_config")
    sizes = section.items("weight_block_size")
    if section.values.get("quant_method") != "fp8" or section.text("fmt", "e4m3") != "e4m3" or len(sizes) != 2:
        raise EngineError(
            f"{section.source} marks a checkpoint that is already quantised, and not as block-FP8; "
            'use its bf16, fp16 or fp32 original, with quantization="wint8" or "wint4"'
        )
    rows, columns = (check_integer(section.name("weight_block_size"), size, 1, 2**31 - 1) for size in sizes)
    return rows, columns


class TensorFiles:
    """Every tensor that a program needs is checked on opening, before any is read."""

    def __init__(self, checkpoint: Checkpoint, needed: Sequence[Tensor], block: Block | None = None) -> None:
        self._stored = {name: stored for path in _files(checkpoint) for name, stored in _contents(path).items()}
        self._block = block
        shapes = {tensor.name: tensor.stored_shape for tensor in needed}
        scaled = {name for name, stored in self._stored.items() if block and stored.dtype == _FP8}
        scaled = {name for name in scaled & shapes.keys() if len(shapes[name]) == 2}
        for name in sorted(scaled):
            sizes = zip(shapes[name], block or (), strict=True)
            shapes[name + _SCALES] = tuple(-(-size // step) for size, step in sizes)
        if missing := [name for name in shapes if name not in self._stored]:
            others = f" and {len(missing) - 1} more" if missing[1:] else ""
            raise EngineError(f"{checkpoint.name} lacks the tensor {missing[0]}{others}, which config.json calls for")
        for name, expected in shapes.items():
            path, shape, dtype, _ = self._stored[name]
            if shape != expected:
                raise EngineError(f"{path}: {name} has shape {shape}, but config.json implies {expected}")
            if dtype not in _DTYPES and name not in scaled:
                raise EngineError(
                    f"{path}: {name} is {dtype}; expected one of {', '.join(_DTYPES)}, "
                    f"or a matrix of {_FP8} with a quantization_config that gives its weight_block_size"
                )

    def report_unused(self, used: Collection[str], ignored_prefixes: tuple[str, ...]) -> None:
        spare = (name for name in self._stored if name.removesuffix(_SCALES) not in used)
        if unused := sorted(n for n in spare if not n.endswith(_REDUNDANT) and not n.startswith(ignored_prefixes)):
            logging.getLogger("engine").warning("config.json leaves %d tensor(s) unused: %s", len(unused), unused[:3])

    def digest(self) -> str:
        """Tells checkpoints of one shape apart, however they are cut into files, by a sample of every tensor."""
        samples = {}
        for path, tensors in groupby(self._stored.items(), lambda item: item[1].path):
            with _opened(path) as file:
                for name, stored in tensors:
                    half = math.prod(stored.shape) // 2  # in bytes this stays within the tensor, whatever its dtype
                    samples[name] = os.pread(file.fileno(), min(half, _SAMPLE_BYTES), stored.offset + half)
        return hashlib.sha256(b"".join(name.encode() + samples[name] for name in sorted(samples))).hexdigest()[:16]

    def stored_head_differs(self, embedding: Tensor) -> bool:
        """Whether the files hold an `lm_head.weight` with other values than this rank's rows of the tied embedding."""
        if _HEAD not in self._stored:
            return False
        stored = self._stored[_HEAD]
        if stored.shape != embedding.stored_shape or stored.dtype not in _DTYPES:
            return True  # loading it as the head then says what is wrong with it
        head, (height, width) = replace(embedding, name=_HEAD), embedding.shape
        step = max(_COMPARED_VALUES // width, 1)
        for start in range(0, height, step):
            rows = range(start, start + step)
            head_rows, embedding_rows = self.read(head, rows), self.read(embedding, rows)
            if head_rows.dtype != embedding_rows.dtype:
                head_rows, embedding_rows = widen(head_rows), widen(embedding_rows)
            if not np.array_equal(head_rows, embedding_rows):
                return True
        return False

    def dtype(self, tensor: Tensor) -> str:
        stored = self._stored[tensor.name].dtype
        return FP8 if stored == _FP8 else _DTYPES[stored]

    def read(self, tensor: Tensor, rows: range | None = None) -> NDArray[Any]:
        window = _window(tensor, rows)
        values = _read(self._stored[tensor.name], window)
        if self._block and self._stored[tensor.name].dtype == _FP8:
            values = FP8_VALUES[values] * self._scales(tensor.name, window, self._block)
        return np.ascontiguousarray(values.T) if tensor.transposed else values

    def read_fp8(self, tensor: Tensor, rows: range, group: int) -> tuple[NDArray[np.uint8], NDArray[np.float32]]:
        assert self._block
        window = _window(tensor, rows)
        codes = _read(self._stored[tensor.name], window)
        window[not tensor.transposed] = window[not tensor.transposed][::group]
        scales = self._scales(tensor.name, window, self._block)
        return (codes.T, scales.T) if tensor.transposed else (codes, scales)

    def _scales(self, name: str, window: list[range], block: Block) -> NDArray[np.float32]:
        """One for each value in the window."""
        stored = self._stored[name + _SCALES]
        rows, columns = (
            np.arange(own.start, own.stop, own.step) // size for own, size in zip(window, block, strict=True)
        )
        scales = widen(_read(stored, [range(rows[0], rows[-1] + 1), range(stored.shape[1])]))
        return np.asarray(scales.take(columns, axis=1).take(rows - rows[0], axis=0))


def _window(tensor: Tensor, rows: range | None) -> list[range]:
    window = [cut.held for cut in tensor.cuts]
    if rows is not None:
        window[tensor.transposed] = window[tensor.transposed][rows.start : rows.stop]
    return window


def _read(stored: _Stored, window: list[range]) -> NDArray[Any]:
    """Touches only the window's bytes. Whole rows are read; parts of rows are copied from a passing map."""
    dtype = np.dtype(np.uint8) if stored.dtype == _FP8 else ARRAY_TYPES[_DTYPES[stored.dtype]]
    rows, *columns = window
    shape = len(rows), *stored.shape[1:]
    start = stored.offset + rows.start * dtype.itemsize * int(np.prod(shape[1:]))
    with _opened(stored.path) as file:
        if tuple(map(len, window)) != shape:
            return np.array(np.memmap(file, dtype, "r", start, shape)[:, columns[0].start : columns[0].stop])
        values = np.empty(shape, dtype)
        file.seek(start)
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
    except (SafetensorError, OSError, EOFError, ValueError) as error:
        raise EngineError(
            f"{path} is truncated, damaged or unreadable ({error}); delete it and download it again"
        ) from None

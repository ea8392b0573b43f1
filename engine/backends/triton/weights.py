"""A program's weights on the device: the format of each bank, and their loading.

A bank is [matrices, n, stride]. A gated matrix has a row of the gate and then one of the up projection, by turns.

| Format | A row | float32 scales, [matrices, groups, n] |
| a float | its k values | none |
| wint8 | value / scale, in a signed byte | one for each 128 columns |
| wint4 | value / scale + 8, in four bits | one for each 64 |
| fp8 | a block-FP8 checkpoint's own bytes | its own, repeated for each row |

A quantised row is 32-bit words, in runs of 128 columns, or of an FP8 group. A run is two or four pieces of equal width,
and a word has two neighbouring columns of each piece, one in each of its halves. So a shift and a mask give a pair.
"""

import math
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine.backends.triton.device import Device
from engine.backends.triton.kernels.packing import pack
from engine.backends.triton.launch import Launch, Launcher, blocks
from engine.backends.triton.memory import Arena, Buffer
from engine.config.quantization import choose_packed_format
from engine.program.backend import BackendConfig
from engine.program.ops import Linear, Matrix, MatrixGroup, Tensor
from engine.program.weights import ARRAY_TYPES, FP8, StoredFormats, WeightSource, widen

RUN = 128  # columns that are quantised, and multiplied, in one go
_INTEGER_FORMATS = {4: "wint4", 8: "wint8"}
_GROUPS = {"wint8": RUN, "wint4": RUN // 2}
_PIECES = {"wint8": 2, FP8: 2, "wint4": 4}
_LEAST_FP8_GROUP = 32  # with smaller blocks, or a rank's share that starts off them, the weights are widened
_PACK_ROWS = 32
_DTYPE_OF = {array_type: dtype for dtype, array_type in ARRAY_TYPES.items()} | {np.dtype(np.uint8): "uint8"}


@dataclass(frozen=True)
class Packed:
    values: Buffer
    scales: Buffer | None
    format: str
    n: int
    k: int
    stride: int
    group: int
    gated: bool

    @property
    def pieces(self) -> int:
        return _PIECES.get(self.format, 0)

    @property
    def run(self) -> int:
        return self.group if self.format == FP8 else RUN


class DeviceWeights:
    """Lowering asks this for buffers. `load` then fills all that were asked for."""

    def __init__(self, setup: BackendConfig, stored: StoredFormats) -> None:
        self._setup, self._stored, self._banks = setup, stored, setup.program.matrix_groups
        self.arena = Arena()
        self.dtype = self._activations()
        self._packed = {bank[0]: self._lay_out(bank) for bank in self._banks}
        self._constants: dict[Buffer, Callable[[WeightSource], NDArray[Any]]] = {}

    def __getitem__(self, first: Matrix) -> Packed:
        return self._packed[first]

    @property
    def constant_bytes(self) -> int:
        return sum(buffer.memory.size for buffer in self._constants)

    def constant(self, name: Hashable, count: int, dtype: str, make: Callable[[WeightSource], NDArray[Any]]) -> Buffer:
        buffer = self.arena.reserve(name, count, dtype)
        self._constants[buffer] = make
        return buffer

    def vector(self, tensor: Tensor) -> Buffer:
        return self.constant(tensor, math.prod(tensor.shape), "float32", lambda source: widen(source.read(tensor)))

    def bias(self, op: Linear) -> Buffer | None:
        def make(source: WeightSource) -> NDArray[np.float32]:
            pairs = zip(op.bias, op.matrix.parts, strict=True)
            parts = [widen(source.read(own)) if own else np.zeros(part.shape[0], np.float32) for own, part in pairs]
            return np.stack(parts, axis=1) if op.matrix.gated else np.concatenate(parts)

        return self.constant(op.bias, self[op.matrix].n, "float32", make) if any(op.bias) else None

    def load(
        self,
        source: WeightSource,
        device: Device,
        launcher: Launcher,
        staging: Buffer,
        advance: Callable[[float], None],
    ) -> None:
        """The device converts and quantises, a slab of rows at a time."""
        for buffer, make in self._constants.items():
            device.upload(buffer, make(source))
        total = sum(matrix.size for bank in self._banks for matrix in bank)
        for bank in self._banks:
            packed = self[bank[0]]
            for index, matrix in enumerate(bank):
                scales = np.empty((blocks(packed.k, packed.group), packed.n) if packed.format == FP8 else 0, np.float32)
                for part, rows, targets in _slabs(matrix, staging.size):
                    if packed.format == FP8:
                        slab, own = source.read_quantized(part, rows, packed.group)
                        scales[:, targets] = own.T
                    else:
                        slab = source.read(part, rows)
                    device.upload(staging, slab)
                    launch = _packing(packed, staging.view(_DTYPE_OF[slab.dtype]), index, targets)
                    launcher.prepare([launch])
                    launcher.bind(launch)()
                if packed.scales and packed.format == FP8:
                    device.upload(packed.scales[index * scales.size :], scales)
                advance(matrix.size / total)

    def usual_launches(self, staging: Buffer) -> Iterator[Launch]:
        """One of each that `load` makes, if a bank's parts are stored alike."""
        for first, packed in self._packed.items():
            stored = self._stored(first.parts[0]).dtype
            dtype = "uint8" if packed.format == FP8 else "float32" if stored == FP8 else stored
            yield _packing(packed, staging.view(dtype), 0, range(1))

    def _activations(self) -> str:
        """The dtype of the matrices that are not quantised, and of what they multiply."""
        if self._setup.dtype != "auto":
            return self._setup.dtype
        parts = (part for bank in self._banks for matrix in bank if matrix.min_bits < 32 for part in matrix.parts)
        dtypes = {self._stored(part).float_dtype for part in parts}
        dtype = dtypes.pop() if len(dtypes) == 1 else "float32"
        return "bfloat16" if dtype == "float32" and self._setup.quantization else dtype

    def _format(self, bank: MatrixGroup) -> tuple[str, int]:
        """And the columns that share a scale."""
        setup, parts = self._setup, [part for matrix in bank for part in matrix.parts]
        if bank[0].min_bits == 32:
            return "float32", 1
        if setup.quantization:
            name = choose_packed_format(setup.quantization, bank[0].min_bits, _INTEGER_FORMATS)
            return name, _GROUPS[name]
        stored, *other_formats = {self._stored(part) for part in parts}
        if setup.dtype == "auto" and stored.dtype == FP8 and stored.scale_block and not other_formats:
            column_axis = 0 if parts[0].transposed else 1
            first_columns = [part.shards[column_axis].indices.start for part in parts]
            group = math.gcd(RUN, stored.scale_block[column_axis], *first_columns)
            if group >= _LEAST_FP8_GROUP:
                return FP8, group
        return self.dtype, 1

    def _lay_out(self, bank: MatrixGroup) -> Packed:
        (name, group), first = self._format(bank), bank[0]
        n, k = first.size // first.columns, first.columns
        if group == 1:
            return Packed(self.arena.reserve(first, len(bank) * n * k, name), None, name, n, k, k, 1, first.gated)
        run = group * _PIECES[name] // 2
        stride, groups = blocks(k, run) * group // 4, blocks(k, run) * run // group
        values = self.arena.reserve(first, len(bank) * n * stride, "int32")
        scales = self.arena.reserve((first, "scales"), len(bank) * groups * n, "float32")
        return Packed(values, scales, name, n, k, stride, group, first.gated)


def _slabs(matrix: Matrix, room: int) -> Iterator[tuple[Tensor, range, range]]:
    """Rows of a part that fit in `room` bytes as float32, and the rows of the packed matrix that they become."""
    height, first = room // (4 * matrix.columns), 0
    for index, part in enumerate(matrix.parts):
        count = part.shape[0]
        targets = range(index, 2 * count, 2) if matrix.gated else range(first, first := first + count)
        for start in range(0, count, height):
            yield part, range(count)[start : start + height], targets[start : start + height]


def _packing(packed: Packed, slab: Buffer, matrix: int, targets: range) -> Launch:
    return Launch(
        pack,
        (blocks(len(targets), _PACK_ROWS), blocks(packed.k, packed.run)),
        weights=packed.values,
        scales=packed.scales,
        source=slab,
        matrix=matrix,
        first=targets.start,
        spacing=targets.step,
        count=len(targets),
        n=packed.n,
        k=packed.k,
        stride=packed.stride,
        FORMAT=packed.format,
        BLOCK_N=_PACK_ROWS,
        RUN=packed.run,
        PIECES=packed.pieces,
    )

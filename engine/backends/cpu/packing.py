"""Reads a program's matrices into the kernels' formats, a few megabytes at a time."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine.backends.cpu.abi import STORAGE, structs
from engine.backends.cpu.balance import SAMPLE_ROWS, balance
from engine.backends.cpu.machine import ALIGNMENT, Machine
from engine.config.quantization import choose_packed_format
from engine.program.backend import BackendConfig
from engine.program.ops import Experts, Linear, Matrix, MatrixGroup, Norm, Tensor
from engine.program.weights import ARRAY_TYPES, StoredFormats, WeightSource, widen

_STORAGE_OF = {array_type: STORAGE[dtype] for dtype, array_type in ARRAY_TYPES.items()}
_INTEGER_FORMATS = {4: "wint4", 6: "wint6", 8: "wint8"}
_SLAB_VALUES = 1 << 21
_SLAB_ROWS = 64  # a slab holds a multiple of this many rows: whole strips on every instruction set


def lay_out(machine: Machine, setup: BackendConfig, stored: StoredFormats) -> dict[Matrix, tuple[Any, int]]:
    """Each matrix's native description, with no address yet, and its bytes."""
    laid_out = {}
    for bank in setup.program.matrix_groups:
        storage = STORAGE[_storage(bank, setup, stored)]
        for matrix in bank:
            packed = structs.Packed(None, storage, matrix.outputs, matrix.columns, matrix.gated)
            laid_out[matrix] = packed, -(-machine.library.engine_packed_bytes(packed) // ALIGNMENT) * ALIGNMENT
    return laid_out


def _storage(bank: MatrixGroup, setup: BackendConfig, stored: StoredFormats) -> str:
    if bank[0].min_bits == 32:
        return "float32"
    if setup.quantization:
        return choose_packed_format(setup.quantization, bank[0].min_bits, _INTEGER_FORMATS)
    if setup.dtype != "auto":
        return setup.dtype
    dtypes = {stored(part).float_dtype for matrix in bank for part in matrix.parts}
    return dtypes.pop() if len(dtypes) == 1 else "float32"


def _norms_before(setup: BackendConfig) -> dict[Matrix, Norm | None]:
    norms: dict[Matrix, Norm | None] = {}
    for op in setup.program.ops:
        if isinstance(op, Linear):
            norms.setdefault(op.matrix, op.norm)
        elif isinstance(op, Experts):
            norms |= dict.fromkeys(op.ups, op.norm)
    return norms


class PackedWeights:
    """All matrices lie in one block of memory, in the order in which a step reads them."""

    def __init__(
        self, machine: Machine, setup: BackendConfig, weights: WeightSource, advance: Callable[[float], None]
    ) -> None:
        self._machine, self._weights = machine, weights
        self.packed: dict[Matrix, Any] = {}
        self.input_gains: dict[Matrix, NDArray[np.float32]] = {}  # what a balanced matrix's inputs are multiplied by
        laid_out, norms = lay_out(machine, setup, weights.stored_format), _norms_before(setup)
        fine = STORAGE["float32"], STORAGE["float16"]
        self.are_coarse = any(packed.storage not in fine for packed, _ in laid_out.values())  # bf16, or quantised
        total = sum(size for _, size in laid_out.values())
        address = machine.allocate((total,), np.uint8).ctypes.data
        for matrix, (packed, size) in laid_out.items():
            self.packed[matrix], packed.data = packed, address
            self._pack(matrix, norms.get(matrix))
            address += size
            advance(size / total)

    def vector(self, tensor: Tensor) -> NDArray[np.float32]:
        return widen(self._weights.read(tensor)).ravel()

    def unpack(self, matrix: Matrix) -> NDArray[np.float32]:
        values = np.empty((matrix.outputs, matrix.columns), np.float32)
        self._machine.library.engine_unpack(self.packed[matrix], values.ctypes.data)
        return values * self.input_gains.get(matrix, np.float32(1))

    def _pack(self, matrix: Matrix, norm: Norm | None) -> None:
        gain = None
        if self.packed[matrix].storage in map(STORAGE.get, _INTEGER_FORMATS.values()):
            sizes, mean = balance(self._sample(matrix), self.vector(norm.gain) if norm else None)
            self.input_gains[matrix], gain = sizes, 1 / sizes
            if mean is not None:
                self.packed[matrix].mean = self._machine.constant(mean * gain)
        for is_up, parts in enumerate([(part,) for part in matrix.parts] if matrix.gated else [matrix.parts]):
            for first, slab in self._slabs(parts):
                pointers = slab.ctypes.data, None if gain is None else gain.ctypes.data
                rows = structs.Rows(*pointers, _STORAGE_OF[slab.dtype], first, len(slab), is_up)
                self._machine.library.engine_pack(self._machine.handle, self.packed[matrix], rows)

    def _sample(self, matrix: Matrix) -> NDArray[np.float32]:
        step = max(sum(part.shape[0] for part in matrix.parts) // SAMPLE_ROWS, 1)
        return np.concatenate([widen(slab[::step]) for _, slab in self._slabs(matrix.parts)])

    def _slabs(self, parts: tuple[Tensor, ...]) -> Iterator[tuple[int, NDArray[Any]]]:
        """The stacked parts in runs of rows, each with the number of its first."""
        total = sum(part.shape[0] for part in parts)
        height = max(_SLAB_VALUES // parts[0].shape[1] // _SLAB_ROWS, 1) * _SLAB_ROWS
        for first in range(0, total, height):
            pieces, start = [], first
            for part in parts:
                if rows := range(max(start, 0), min(start + height, part.shape[0])):
                    pieces.append(self._weights.read(part, rows))
                start -= part.shape[0]
            if len({piece.dtype for piece in pieces}) > 1:
                pieces = list(map(widen, pieces))
            yield first, pieces[0] if len(pieces) == 1 else np.concatenate(pieces)

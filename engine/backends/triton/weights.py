"""Chooses the packed format of each matrix, and loads the weights onto the device.

The matrices of a MatrixGroup, such as a layer's experts, are stored together as [matrices, n, row stride]. In a gated
matrix, the rows of the gate and of the up projection alternate.

| Format  | Each weight is stored as                  | float32 scales, as [matrices, groups, n]     |
| a float | itself                                    | none                                         |
| wint8   | value / scale, in a signed byte           | one for each 128 columns                     |
| wint4   | value / scale + 8, in four bits           | one for each 64 columns                      |
| fp8     | the byte from a block-FP8 checkpoint      | the checkpoint's, repeated for each row      |

A quantised row is a sequence of 32-bit words, in packed blocks of 128 columns (for fp8, of one scale group). A block is
cut into equal slices: two for 8-bit codes, and four for 4-bit ones. A word holds two neighbouring columns of every
slice, one in each 16-bit half, so one shift and one mask extract a pair of 16-bit values. With wint4, word i of a block
holds these columns, four bits each, from the low bits up:

    2i, 32 + 2i, 64 + 2i, 96 + 2i  |  2i + 1, 33 + 2i, 65 + 2i, 97 + 2i
"""

import math
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine.backends.triton.device import Device
from engine.backends.triton.kernels.pack_weights import pack_weights
from engine.backends.triton.launch import Launch, Launcher, cdiv
from engine.backends.triton.memory import Arena, Buffer
from engine.config.cache import ITEM_BYTES
from engine.config.quantization import choose_packed_format
from engine.program.backend import BackendConfig
from engine.program.ops import Linear, Matrix, MatrixGroup, Tensor
from engine.program.weights import ARRAY_TYPES, FP8, StoredFormats, WeightSource, widen

PACK_BLOCK = 128  # the columns in a packed block, which the matmul kernel takes in one iteration
_INTEGER_FORMATS = {4: "wint4", 8: "wint8"}
_GROUP_SIZES = {"wint8": PACK_BLOCK, "wint4": PACK_BLOCK // 2}  # the columns that share a scale: always two slices
_SLICES = {"wint8": 2, FP8: 2, "wint4": 4}
# A slice must be at least 16 columns wide for tl.dot. FP8 weights with a smaller group are dequantised at load time.
_MIN_FP8_GROUP_SIZE = 32
_PACK_BLOCK_ROWS = 32  # the rows for each program of the packing kernel. It is an estimate, and affects only load time.
_DTYPE_NAMES = {array_type: dtype for dtype, array_type in ARRAY_TYPES.items()} | {np.dtype(np.uint8): "uint8"}

ConstantReader = Callable[[WeightSource], NDArray[Any]]


@dataclass(frozen=True)
class PackedWeights:
    """The matrices of one MatrixGroup on the device. Each has `n` rows and `k` columns."""

    values: Buffer
    scales: Buffer | None  # None for a float format
    format: str
    n: int
    k: int
    row_stride: int  # in elements of `values`
    group_size: int  # the columns that share a scale
    gated: bool

    @property
    def slices(self) -> int:
        """The number of slices in a packed block, or 0 for a float format."""
        return _SLICES.get(self.format, 0)

    @property
    def pack_block(self) -> int:
        return self.group_size if self.format == FP8 else PACK_BLOCK


class DeviceWeights:
    """Reserves buffers for weights while the program is lowered. `load` then fills every buffer that was reserved."""

    def __init__(self, config: BackendConfig, stored_format: StoredFormats) -> None:
        self._config = config
        self._stored_format = stored_format
        self._matrix_groups = config.program.matrix_groups
        self.arena = Arena()
        self.dtype = self._choose_activation_dtype()
        self._packed = {matrices[0]: self._reserve(matrices) for matrices in self._matrix_groups}
        self._constants: dict[Buffer, ConstantReader] = {}

    def __getitem__(self, first_matrix: Matrix) -> PackedWeights:
        """Returns the weights of the MatrixGroup that starts with this matrix."""
        return self._packed[first_matrix]

    @property
    def constant_bytes(self) -> int:
        return sum(buffer.allocation.nbytes for buffer in self._constants)

    def constant(self, name: Hashable, count: int, dtype: str, read: ConstantReader) -> Buffer:
        """Reserves a small array, which `load` fills with the result of `read`."""
        buffer = self.arena.reserve(name, count, dtype)
        self._constants[buffer] = read
        return buffer

    def vector(self, tensor: Tensor) -> Buffer:
        """Reserves a float32 copy of a checkpoint tensor, such as a norm's weight."""
        return self.constant(tensor, math.prod(tensor.shape), "float32", lambda source: widen(source.read(tensor)))

    def bias(self, op: Linear) -> Buffer | None:
        """Reserves the op's biases, in the order of the packed matrix's rows. A part without a bias gets zeros."""
        if not any(op.bias):
            return None

        def read(source: WeightSource) -> NDArray[np.float32]:
            biases = []
            for bias, part in zip(op.bias, op.matrix.parts, strict=True):
                biases.append(widen(source.read(bias)) if bias else np.zeros(part.shape[0], np.float32))
            return np.stack(biases, axis=1) if op.matrix.gated else np.concatenate(biases)

        return self.constant(op.bias, self[op.matrix].n, "float32", read)

    def load(
        self,
        source: WeightSource,
        device: Device,
        launcher: Launcher,
        staging: Buffer,
        advance: Callable[[float], None],
    ) -> None:
        """Uploads all weights. Matrices pass through `staging`, and are converted or quantised on the device."""
        for buffer, read in self._constants.items():
            device.upload(buffer, read(source))
        total_size = sum(matrix.size for matrices in self._matrix_groups for matrix in matrices)
        for matrices in self._matrix_groups:
            for index, matrix in enumerate(matrices):
                _load_matrix(self[matrices[0]], index, matrix, source, device, launcher, staging)
                advance(matrix.size / total_size)

    def packing_launches(self, staging: Buffer) -> Iterator[Launch]:
        """Yields a launch of each variant that `load` uses, provided that a group's tensors are all stored alike."""
        for first_matrix, packed in self._packed.items():
            source_dtype = self._stored_format(first_matrix.parts[0]).dtype
            if packed.format == FP8:
                source_dtype = "uint8"
            elif source_dtype not in ARRAY_TYPES:  # the weight source dequantises it
                source_dtype = "float32"
            yield _packing_launch(packed, staging.view(source_dtype), 0, range(1))

    def _choose_activation_dtype(self) -> str:
        """Returns the dtype of the activations, and of the matrices that are not quantised."""
        if self._config.dtype != "auto":
            return self._config.dtype
        stored_dtypes: set[str] = set()
        for matrices in self._matrix_groups:
            for matrix in matrices:
                if matrix.min_bits < 32:
                    stored_dtypes.update(self._stored_format(part).float_dtype for part in matrix.parts)
        dtype = stored_dtypes.pop() if len(stored_dtypes) == 1 else "float32"
        if dtype == "float32" and self._config.quantization:
            return "bfloat16"
        return dtype

    def _choose_format(self, matrices: MatrixGroup) -> tuple[str, int]:
        """Returns the packed format, and the number of columns that share a scale (1 for a float format)."""
        if matrices[0].min_bits == 32:
            return "float32", 1
        if self._config.quantization:
            name = choose_packed_format(self._config.quantization, matrices[0].min_bits, _INTEGER_FORMATS)
            return name, _GROUP_SIZES[name]
        parts = [part for matrix in matrices for part in matrix.parts]
        stored, *other_formats = {self._stored_format(part) for part in parts}
        if self._config.dtype == "auto" and stored.dtype == FP8 and stored.scale_block and not other_formats:
            # A group must lie within one of the checkpoint's scale blocks, wherever this rank's shard starts.
            column_axis = 0 if parts[0].transposed else 1
            first_columns = [part.shards[column_axis].indices.start for part in parts]
            group_size = math.gcd(PACK_BLOCK, stored.scale_block[column_axis], *first_columns)
            if group_size >= _MIN_FP8_GROUP_SIZE:
                return FP8, group_size
        return self.dtype, 1

    def _reserve(self, matrices: MatrixGroup) -> PackedWeights:
        name, group_size = self._choose_format(matrices)
        first = matrices[0]
        k = first.columns
        n = first.size // k
        if group_size == 1:
            values = self.arena.reserve(first, len(matrices) * n * k, name)
            return PackedWeights(values, None, name, n, k, row_stride=k, group_size=1, gated=first.gated)
        pack_block = group_size * _SLICES[name] // 2
        num_blocks = cdiv(k, pack_block)
        words_per_row = num_blocks * group_size // 4
        groups_per_row = num_blocks * pack_block // group_size
        values = self.arena.reserve(first, len(matrices) * n * words_per_row, "int32")
        scales = self.arena.reserve((first, "scales"), len(matrices) * groups_per_row * n, "float32")
        return PackedWeights(values, scales, name, n, k, words_per_row, group_size, first.gated)


def _load_matrix(
    packed: PackedWeights,
    index: int,
    matrix: Matrix,
    source: WeightSource,
    device: Device,
    launcher: Launcher,
    staging: Buffer,
) -> None:
    """Loads matrix number `index` of a group, in batches of rows that fit the staging buffer."""
    is_fp8 = packed.format == FP8
    fp8_scales = np.empty((cdiv(packed.k, packed.group_size), packed.n) if is_fp8 else 0, np.float32)
    for part, rows, target_rows in _row_batches(matrix, staging.nbytes):
        if is_fp8:
            values, scales = source.read_quantized(part, rows, packed.group_size)
            fp8_scales[:, target_rows] = scales.T
        else:
            values = source.read(part, rows)
        device.upload(staging, values)
        launch = _packing_launch(packed, staging.view(_DTYPE_NAMES[values.dtype]), index, target_rows)
        launcher.compile([launch])
        launcher.bind(launch)()
    if is_fp8 and packed.scales:
        device.upload(packed.scales[index * fp8_scales.size :], fp8_scales)


def _row_batches(matrix: Matrix, max_bytes: int) -> Iterator[tuple[Tensor, range, range]]:
    """Yields a tensor, some of its rows that fit `max_bytes` as float32, and their rows in the packed matrix."""
    batch_rows = max_bytes // (ITEM_BYTES["float32"] * matrix.columns)
    first_row = 0
    for index, part in enumerate(matrix.parts):
        num_rows = part.shape[0]
        target_rows = range(index, 2 * num_rows, 2) if matrix.gated else range(first_row, first_row + num_rows)
        first_row += num_rows
        for start in range(0, num_rows, batch_rows):
            batch = slice(start, start + batch_rows)
            yield part, range(num_rows)[batch], target_rows[batch]


def _packing_launch(packed: PackedWeights, source: Buffer, matrix_index: int, target_rows: range) -> Launch:
    return Launch(
        pack_weights,
        (cdiv(len(target_rows), _PACK_BLOCK_ROWS), cdiv(packed.k, packed.pack_block)),
        num_warps=4,
        weights=packed.values,
        scales=packed.scales,
        source=source,
        matrix=matrix_index,
        first_row=target_rows.start,
        row_step=target_rows.step,
        num_rows=len(target_rows),
        n=packed.n,
        k=packed.k,
        row_stride=packed.row_stride,
        FORMAT=packed.format,
        PACK_BLOCK=packed.pack_block,
        SLICES=packed.slices,
        BLOCK_N=_PACK_BLOCK_ROWS,
    )

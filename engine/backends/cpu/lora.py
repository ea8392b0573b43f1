"""Packs a LoRA adapter's factors for the kernels."""

import ctypes
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine.backends.cpu.abi import STORAGE, structs
from engine.backends.cpu.context import NativeContext, aligned_empty
from engine.program.lora import LoraAdapter, adapted_ops, fused_factors
from engine.program.ops import Program


class PackedAdapter:
    """Owns its memory, so that dropping it frees the adapter. `address` is that of a LoraMatrices for each Lora op."""

    def __init__(self, context: NativeContext, program: Program, adapter: LoraAdapter) -> None:
        self._context = context
        self._memory: list[NDArray[np.uint8]] = []
        linears = adapted_ops(program)
        self._matrices = (structs.LoraMatrices * len(linears))()
        for entry, op in zip(self._matrices, linears, strict=True):
            factors = fused_factors(op.matrix, adapter)
            if factors:
                entry.down, entry.up = self._pack(factors.down), self._pack(factors.up)
        self.address = ctypes.addressof(self._matrices)

    def _pack(self, values: NDArray[np.float32]) -> Any:
        library, storage = self._context.library, STORAGE["float32"]
        values = np.ascontiguousarray(values, np.float32)
        packed = structs.PackedMatrix(storage=storage, rows=values.shape[0], columns=values.shape[1])
        self._memory.append(aligned_empty(library.engine_packed_bytes(packed)))
        packed.data = self._memory[-1].ctypes.data
        source = structs.SourceRows(data=values.ctypes.data, storage=storage, num_rows=len(values))
        library.engine_pack(self._context.handle, packed, source)
        return packed

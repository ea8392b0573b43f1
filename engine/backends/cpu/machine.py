"""A native machine: its threads, and the memory that its ops point into."""

import weakref
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from engine.backends.cpu.abi import load_library
from engine.backends.cpu.build import build
from engine.config import EngineError

ALIGNMENT = 64  # a cache line, and the widest vector


class Machine:
    def __init__(self, threads: int) -> None:
        path = build()
        try:
            self.library = load_library(path)
        except OSError as error:
            raise EngineError(f"{path} cannot be loaded ({error}); delete it, or set ENGINE_CACHE") from None
        instruction_set = self.library.engine_instruction_set()
        if instruction_set is None:
            raise EngineError(f"{path} was built for instructions that this CPU lacks; unset ENGINE_CPU")
        self.instruction_set: str = instruction_set.decode()
        self.handle = self.library.engine_open(threads)
        if not self.handle:
            raise EngineError(f"the system would not start {threads} threads; ask for fewer")
        self._memory: list[NDArray[Any]] = []
        self._stop = weakref.finalize(self, self.library.engine_close, self.handle)
        self._stop.atexit = False  # a daemon thread may still be in a step

    def allocate(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        """Uninitialised, so that it costs nothing until it is written. NumPy asks for huge pages where they help."""
        size = int(np.prod(shape)) * np.dtype(dtype).itemsize
        block = np.empty(size + ALIGNMENT, np.uint8)
        self._memory.append(block)
        start = -block.ctypes.data % ALIGNMENT
        return block[start : start + size].view(dtype).reshape(shape)

    def constant(self, values: ArrayLike, dtype: DTypeLike = np.float32) -> int:
        """The address of a copy."""
        copy = self.allocate(np.shape(values), dtype)
        copy[...] = values
        return copy.ctypes.data

    def close(self) -> None:
        self._stop()
        self._memory.clear()

"""The Python owner of a native Context (kernels/context.h), and of the memory that its ops point into."""

import math
import weakref
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from engine.backends.cpu.abi import load_library, structs
from engine.backends.cpu.build import build, build_key
from engine.config import EngineError
from engine.program.backend import NodeThreads

ALIGNMENT = 64  # the bytes of a cache line, and of the widest vector


@cache
def _numpy_dtype(dtype: Any) -> np.dtype[Any]:
    """The result is cached because NumPy is slow to convert a ctypes struct."""
    converted: np.dtype[Any] = np.dtype(dtype)
    return converted


def aligned_empty(num_bytes: int) -> NDArray[np.uint8]:
    allocation = np.empty(num_bytes + ALIGNMENT, np.uint8)
    start = -allocation.ctypes.data % ALIGNMENT
    return allocation[start : start + num_bytes]


class NativeContext:
    """Loads the kernels, compiling them if necessary, and starts their thread pool."""

    def __init__(self, threads: int, thread_placement: Sequence[NodeThreads] = ()) -> None:
        """`thread_placement` divides the threads among NUMA nodes. Without it, they may run on any CPU."""
        path = build()
        try:
            self.library = load_library(path)
        except OSError as error:
            raise EngineError(
                f"{path} cannot be loaded ({error}); delete it so that it is rebuilt, "
                "or set ENGINE_CACHE to another folder"
            ) from None
        instruction_set = self.library.engine_instruction_set()
        if instruction_set is None:
            raise EngineError(
                f"{path} was built for instructions that this CPU lacks; unset ENGINE_CPU to build for this CPU"
            )
        self.instruction_set: str = instruction_set.decode()
        self.build_key = build_key(path)
        self.handle = self._open(thread_placement or [NodeThreads(threads, cpus=(), node=None)])
        if not self.handle:
            raise EngineError(f"the system would not start {threads} threads; set `threads` to a lower number")
        self.num_ops = 0
        self._allocations: list[NDArray[Any]] = []
        self._close_native = weakref.finalize(self, self.library.engine_close, self.handle)
        self._close_native.atexit = False  # at exit, a daemon thread may still be in a step

    @property
    def is_built_for_amx(self) -> bool:
        return bool(self.library.engine_built_for_amx())

    @property
    def fp8_group_size(self) -> int:
        """The number of columns that share a scale in a packed FP8 matrix."""
        return int(self.library.engine_fp8_group_size())

    def add_op(self, op: Any) -> None:
        """Appends one of the op structs of abi.h to the native program."""
        add = getattr(self.library, f"engine_add_{type(op).__name__.lower()}")
        add(self.handle, op)
        self.num_ops += 1

    def allocate(self, shape: tuple[int, ...], dtype: Any) -> NDArray[Any]:
        """Returns an aligned array that lives until `close`.

        The array is uninitialised, so it takes no physical memory until it is written. NumPy requests huge pages for
        large arrays.
        """
        item_type = _numpy_dtype(dtype)
        self._allocations.append(aligned_empty(math.prod(shape) * item_type.itemsize))
        return self._allocations[-1].view(item_type).reshape(shape)

    def keep(self, array: NDArray[Any]) -> None:
        """Keeps an array alive until `close`, so that ops can point into it."""
        self._allocations.append(array)

    def constant(self, values: ArrayLike, dtype: DTypeLike = np.float32) -> int:
        """Copies `values` into memory that lives until `close`, and returns the address of the copy."""
        copy = self.allocate(np.shape(values), dtype)
        copy[...] = values
        return copy.ctypes.data

    def close(self) -> None:
        self._close_native()
        self._allocations.clear()

    def _open(self, thread_placement: Sequence[NodeThreads]) -> Any:
        """Starts the threads, and returns the native context, or None if they cannot start."""
        cpu_lists = [np.array(share.cpus, np.int32) for share in thread_placement]  # alive until the call returns
        nodes = (structs.NodeThreads * len(thread_placement))()
        for node, share, cpus in zip(nodes, thread_placement, cpu_lists, strict=True):
            node.cpus = cpus.ctypes.data
            node.cpu_count = len(cpus)
            node.thread_count = share.num_threads
            node.node = -1 if share.node is None else share.node
        return self.library.engine_open(nodes, len(nodes))

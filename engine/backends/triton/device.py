"""What the triton backend needs from a tensor library. backends/paddle and backends/torch each implement it."""

import gc
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from socket import socket
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from engine.backends.triton.memory import Allocation, Buffer
from engine.program.backend import Rendezvous

# A function that queues work on the device's stream: a kernel launch, a library call or the replay of a CUDA graph.
Work = Callable[[], object]


@dataclass(frozen=True)
class GpuInfo:
    """The properties of a GPU that tile sizes and grids depend on."""

    arch: int  # the compute capability, such as 80 for sm_80
    num_sms: int
    shared_bytes: int  # the most shared memory that one thread block may use

    @property
    def has_fp8(self) -> bool:
        return self.arch >= 89


@contextmanager
def no_garbage_collection() -> Iterator[None]:
    """Pauses the collector during graph capture. Freeing an old graph or pinned memory would invalidate the capture."""
    with ExitStack() as stack:
        if gc.isenabled():
            gc.disable()
            stack.callback(gc.enable)
        yield


class Device(Protocol):
    """A device with one stream. Calls are queued on it in order, and do not wait unless their docstring says so."""

    name: str  # such as "gpu:0", or "cpu" for Triton's interpreter
    stream: int  # a CUstream

    def current(self) -> AbstractContextManager[object]:
        """Makes the device and its stream current. Every other method must be called within this context."""

    def free_bytes(self) -> int | None:
        """Returns the device's free memory, or None if it uses the host's memory."""

    def allocate(self, allocation: Allocation) -> None:
        """Sets the allocation's address and tensor. The memory is not initialised."""

    def upload(self, buffer: Buffer, values: NDArray[Any]) -> None:
        """Copies `values` to the start of the buffer. The caller may modify `values` as soon as this returns."""

    def download(self, buffer: Buffer) -> Callable[[], NDArray[np.uint8]]:
        """Queues a copy to the host. The returned function waits for the bytes, and may be called at most once."""

    def matmul(self, out: Buffer, x: Buffer, weights: Buffer, columns: int) -> None:
        """Computes out = x @ weights.T, where `x` and `weights` both have that many columns."""

    def join(self, rendezvous: Rendezvous, listener: socket | None) -> None:
        """Joins the process group of all ranks."""

    def all_reduce(self, buffer: Buffer) -> None:
        """Sums the buffer over all ranks, in place."""

    def capture(self, work: Work) -> Work:
        """Captures `work` in a CUDA graph, and returns the function that replays it. It may first run `work` once."""

    def release(self) -> None:
        """Waits for the stream, destroys all graphs, and returns unreferenced memory to the driver."""

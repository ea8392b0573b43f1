"""All that the backend asks of a tensor library. backends/paddle and backends/torch each implement it."""

import gc
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from socket import socket
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from engine.backends.triton.memory import Buffer, Memory
from engine.program.backend import Rendezvous

Work = Callable[[], object]


@dataclass(frozen=True)
class GpuInfo:
    """What the kernels' shapes depend on."""

    arch: int  # 80 for sm_80
    multiprocessors: int
    shared_bytes: int  # the most that one program may have

    @property
    def has_fp8(self) -> bool:
        return self.arch >= 89


@contextmanager
def no_garbage_collection() -> Iterator[None]:
    """For a capture: garbage may hold graphs or pinned memory, and to free those would spoil it."""
    with ExitStack() as stack:
        if gc.isenabled():
            gc.disable()
            stack.callback(gc.enable)
        yield


class Device(Protocol):
    """Everything happens in order on one stream, and nothing waits for it unless it says so."""

    name: str  # "cpu", or such as "gpu:0"
    stream: int  # a CUstream

    def current(self) -> AbstractContextManager[object]:
        """Every other call is made within this."""

    def free_bytes(self) -> int | None:
        """None if its memory is the host's."""

    def allocate(self, memory: Memory) -> None:
        """Gives it an address and an owner. Its contents are undefined."""

    def upload(self, buffer: Buffer, values: NDArray[Any]) -> None:
        """To the start of the buffer. `values` may be changed at once."""

    def download(self, buffer: Buffer) -> Callable[[], NDArray[np.uint8]]:
        """The buffer as it is at this point of the stream. The function waits for it, and is called at most once."""

    def matmul(self, out: Buffer, x: Buffer, weights: Buffer, columns: int) -> None:
        """out = x @ weights.T, where both have that many columns."""

    def join(self, rendezvous: Rendezvous, listener: socket | None) -> None: ...

    def all_reduce(self, buffer: Buffer) -> None:
        """Sums over the ranks, in place."""

    def capture(self, work: Work) -> Work:
        """Gives a function that repeats what `work` puts on the stream. It may run `work` once itself."""

    def release(self) -> None:
        """Waits for the stream, ends all captures, and gives back the memory that no longer has an owner."""

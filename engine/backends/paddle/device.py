"""The triton backend's Device, on Paddle. docs/gpu.md lists the source that each call here was checked against.

Every allocation is a flat tensor of bytes. It is given a dtype before it is sliced, because in Paddle 3.3 a view as
another dtype scales a slice's offset, which is in bytes already.
"""

import ctypes
import time
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from socket import socket
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle.device.cuda import graphs

from engine.backends.paddle import distributed
from engine.backends.triton.device import Work, no_garbage_collection
from engine.backends.triton.memory import Allocation, Buffer
from engine.config import EngineError
from engine.program.backend import Rendezvous

_COPIES_IN_FLIGHT = 8
_MIN_STAGING_BYTES = 1 << 16


def default_device() -> str:
    return str(paddle.device.get_device())


def is_rocm() -> bool:
    return bool(paddle.is_compiled_with_rocm())


def cuda_device_count() -> int:
    return 0 if is_rocm() else int(paddle.device.cuda.device_count())


def resolve_device(device: str, gpu_index: int) -> str:
    """Returns the name of the device that is `gpu_index` places after `device`, after checking that it works."""
    kind, _, index = device.partition(":")
    kind = "gpu" if kind == "cuda" else kind
    try:
        number = int(index or 0) + gpu_index
        if kind == "gpu" or (gpu_index and kind != "cpu"):
            device = f"{kind}:{number}"
        if kind == "gpu" and 0 < (gpu_count := paddle.device.cuda.device_count()) <= number:
            raise ValueError(f"it sees {gpu_count} GPU(s), and each rank needs its own")
        with paddle.device.device_guard(device):
            paddle.zeros([1])
    except (ValueError, RuntimeError, OSError) as error:
        raise EngineError(f"Paddle cannot use device {device!r}: {error}") from None
    if kind == "gpu":
        paddle.base.core.set_cublas_switch(False)  # turns TF32 off, so that float32 products are exact
    return device


def free_bytes(device: str) -> int | None:
    """Returns a GPU's free memory, or None for the CPU. For other devices, Paddle reports only the total."""
    if not device.startswith("gpu"):
        return None if device == "cpu" else int(paddle.device.get_device_properties(device).total_memory)
    paddle.device.cuda.empty_cache()
    return int(paddle.cuda.mem_get_info(device)[0])


class _StagingBuffer:
    """Host memory for a copy to or from the device. If it is pinned, the copy is asynchronous and `event` ends it."""

    def __init__(self, size: int, pinned: bool) -> None:
        self.size = size
        self.tensor = paddle.empty([size], "uint8", device="cpu")
        self.event = paddle.device.Event() if pinned else None
        if pinned:
            self.tensor = self.tensor.pin_memory()

    def wait(self) -> None:
        """Waits for the last copy by polling, so that other threads run meanwhile and Ctrl-C works."""
        while self.event and not self.event.query():
            time.sleep(0)

    def bytes(self, count: int) -> NDArray[np.uint8]:
        """Returns a view of the first `count` bytes, once the last copy has ended."""
        self.wait()
        return np.asarray((ctypes.c_uint8 * self.size).from_address(self.tensor.data_ptr()), np.uint8)[:count]


class PaddleDevice:
    """On the device "cpu" this serves Triton's interpreter. Every call is then synchronous, and nothing is captured."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._is_gpu = name != "cpu"
        self._staging_pool: deque[_StagingBuffer] = deque()  # the least recently used comes first
        self._graphs: list[Any] = []
        self.stream = 0
        if self._is_gpu:
            self._index = int(name.partition(":")[2])
            self.stream = paddle.device.current_stream(name).stream_base.cuda_stream

    def current(self) -> AbstractContextManager[object]:
        guard: AbstractContextManager[object] = paddle.device.device_guard(self.name)
        return guard

    def free_bytes(self) -> int | None:
        return free_bytes(self.name)

    def allocate(self, allocation: Allocation) -> None:
        tensor = paddle.empty([allocation.nbytes], "uint8", device=self.name)
        allocation.tensor = tensor
        allocation.address = tensor.data_ptr()

    def upload(self, buffer: Buffer, values: NDArray[Any]) -> None:
        assert values.nbytes <= buffer.nbytes, f"{values.nbytes} bytes do not fit {buffer.nbytes}"
        if size := values.nbytes:
            staging = self._take_staging_buffer(size)
            staging.bytes(size).view(values.dtype).reshape(values.shape)[...] = values
            self._copy(_tensor(buffer.view("uint8")[:size]), _slice(staging.tensor, 0, size), staging)
            self._staging_pool.append(staging)

    def download(self, buffer: Buffer) -> Callable[[], NDArray[np.uint8]]:
        staging = self._take_staging_buffer(buffer.nbytes)
        self._copy(_slice(staging.tensor, 0, buffer.nbytes), _tensor(buffer.view("uint8")), staging)
        return _PendingDownload(staging, buffer.nbytes, self._staging_pool)

    def matmul(self, out: Buffer, x: Buffer, weights: Buffer, columns: int) -> None:
        left, right = (_tensor(buffer).view([buffer.count // columns, columns]) for buffer in (x, weights))
        result = _tensor(out).view([left.shape[0], right.shape[0]])
        if self._is_gpu or x.dtype == "float32":
            paddle.matmul(left, right, transpose_y=True, out=result)
        else:  # Paddle has no 16-bit product on a CPU
            exact = paddle.matmul(left.astype("float32"), right.astype("float32"), transpose_y=True)
            result.copy_(exact.astype(x.dtype), True)
        assert result.data_ptr() == out.data_ptr(), "Paddle has moved a product's output"

    def join(self, rendezvous: Rendezvous, listener: socket | None) -> None:
        distributed.join(rendezvous, listener, self.name)

    def all_reduce(self, buffer: Buffer) -> None:
        tensor = _tensor(buffer)
        if self._is_gpu:
            paddle.distributed.stream.all_reduce(tensor, use_calc_stream=True)
        else:  # gloo has no streams, and no bfloat16
            tensor.copy_(distributed.all_reduce(tensor.astype("float32")).astype(buffer.dtype), True)

    def capture(self, work: Work) -> Work:
        if not self._is_gpu:
            return work
        work()  # cuBLAS and NCCL set themselves up at their first call, which a capture would not allow
        paddle.device.synchronize(self.name)
        graph = graphs.CUDAGraph(paddle.CUDAPlace(self._index))
        with no_garbage_collection(), ExitStack() as capturing:
            graph.capture_begin()
            capturing.callback(graph.capture_end)
            work()
        self._graphs.append(graph)
        replay: Work = graph.replay
        return replay

    def release(self) -> None:
        if self._is_gpu:
            paddle.device.synchronize(self.name)
            while self._graphs:
                self._graphs.pop().reset()
            paddle.device.cuda.empty_cache()
        self._staging_pool.clear()

    def _take_staging_buffer(self, size: int) -> _StagingBuffer:
        """Reuses the oldest buffer if the pool is full and that buffer is large enough, and otherwise allocates one."""
        if len(self._staging_pool) >= _COPIES_IN_FLIGHT:
            oldest = self._staging_pool.popleft()
            oldest.wait()
            if oldest.size >= size:
                return oldest
        next_power_of_two = 1 << (size - 1).bit_length()
        return _StagingBuffer(max(next_power_of_two, _MIN_STAGING_BYTES), pinned=self._is_gpu)

    def _copy(self, target: paddle.Tensor, source: paddle.Tensor, staging: _StagingBuffer) -> None:
        address = target.data_ptr()
        target.copy_(source, False)
        assert target.data_ptr() == address, "Paddle has moved a copy's target"
        if staging.event:
            staging.event.record()


class _PendingDownload:
    """A download in progress. Calling it waits for the bytes.

    Its staging buffer returns to the pool even if the result is never read, because the GPU may still be writing to it.
    """

    def __init__(self, staging: _StagingBuffer, size: int, pool: deque[_StagingBuffer]) -> None:
        self._staging = staging
        self._size = size
        self._pool = pool

    def __call__(self) -> NDArray[np.uint8]:
        return self._staging.bytes(self._size).copy()

    def __del__(self) -> None:
        self._pool.append(self._staging)


def _tensor(buffer: Buffer) -> paddle.Tensor:
    whole: paddle.Tensor = buffer.allocation.tensor
    first = buffer.offset // buffer.item_bytes
    return _slice(whole.view(buffer.dtype), first, first + buffer.count)


def _slice(tensor: paddle.Tensor, start: int, stop: int) -> paddle.Tensor:
    """Returns a view. Tensor._slice passes no place, and so would copy pinned memory to the GPU."""
    return paddle.base.core.eager.Tensor(tensor.get_tensor()._slice(start, stop), tensor.place)

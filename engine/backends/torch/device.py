"""The triton backend's Device, on PyTorch. Every allocation is a flat tensor of bytes."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from socket import socket
from typing import Any

import numpy as np
import torch
import torch.distributed
from numpy.typing import NDArray

from engine.backends.network import keep_collectives_on_one_interface
from engine.backends.triton.device import Work, no_garbage_collection
from engine.backends.triton.memory import Allocation, Buffer
from engine.program.backend import Rendezvous


def gpu_count() -> int:
    """Returns the number of NVIDIA GPUs that PyTorch can use. Its ROCm build calls AMD's GPUs "cuda" too."""
    if torch.version.hip or not torch.cuda.is_available():
        return 0
    return int(torch.cuda.device_count())


class TorchDevice:
    """`name` is such as "gpu:0". On "cpu" it serves Triton's interpreter, and every call is done when it returns."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._is_gpu = name != "cpu"
        self._device = torch.device(name.replace("gpu", "cuda"))
        self._graphs: list[Any] = []
        self.stream = 0
        if self._is_gpu:
            self._stream = torch.cuda.Stream(self._device)  # the default stream cannot be captured
            self.stream = self._stream.cuda_stream

    def current(self) -> AbstractContextManager[object]:
        return torch.cuda.stream(self._stream) if self._is_gpu else nullcontext()

    def free_bytes(self) -> int | None:
        if not self._is_gpu:
            return None
        torch.cuda.empty_cache()
        return int(torch.cuda.mem_get_info(self._device)[0])

    def allocate(self, allocation: Allocation) -> None:
        tensor = torch.empty(allocation.nbytes, dtype=torch.uint8, device=self._device)
        allocation.tensor = tensor
        allocation.address = tensor.data_ptr()

    def upload(self, buffer: Buffer, values: NDArray[Any]) -> None:
        assert values.nbytes <= buffer.nbytes, f"{values.nbytes} bytes do not fit {buffer.nbytes}"
        if values.nbytes:
            staged = self._host_bytes(values.nbytes)
            staged.numpy().view(values.dtype).reshape(values.shape)[...] = values
            _bytes_of(buffer)[: values.nbytes].copy_(staged, non_blocking=True)

    def download(self, buffer: Buffer) -> Callable[[], NDArray[np.uint8]]:
        staged = self._host_bytes(buffer.nbytes)
        staged.copy_(_bytes_of(buffer), non_blocking=True)
        copied = self._stream.record_event() if self._is_gpu else None

        def wait() -> NDArray[np.uint8]:
            if copied is not None:
                copied.synchronize()
            return np.array(staged.numpy())  # a copy, so that the caller keeps no pinned memory

        return wait

    def matmul(self, out: Buffer, x: Buffer, weights: Buffer, columns: int) -> None:
        left, right = _tensor_of(x).view(-1, columns), _tensor_of(weights).view(-1, columns)
        with _sums_in_float32():
            torch.mm(left, right.T, out=_tensor_of(out).view(len(left), len(right)))

    def join(self, rendezvous: Rendezvous, listener: socket | None) -> None:
        """The store takes over the first rank's socket. Given only a port, it would listen on every interface."""
        keep_collectives_on_one_interface(rendezvous)
        store = torch.distributed.TCPStore(
            rendezvous.host,
            rendezvous.port,
            rendezvous.ranks,
            is_master=listener is not None,
            master_listen_fd=listener.detach() if listener else None,
        )
        torch.distributed.init_process_group(
            "nccl" if self._is_gpu else "gloo",
            store=store,
            rank=rendezvous.rank,
            world_size=rendezvous.ranks,
            device_id=self._device if self._is_gpu else None,
        )

    def all_reduce(self, buffer: Buffer) -> None:
        torch.distributed.all_reduce(_tensor_of(buffer))

    def capture(self, work: Work) -> Work:
        if not self._is_gpu:
            return work
        work()  # cuBLAS and NCCL set themselves up at their first call, which a capture would not allow
        self._stream.synchronize()
        graph = torch.cuda.CUDAGraph()
        with no_garbage_collection(), ExitStack() as capturing:
            graph.capture_begin(capture_error_mode="thread_local")  # other threads may go on using the GPU
            capturing.callback(graph.capture_end)
            work()
        self._graphs.append(graph)
        replay: Work = graph.replay
        return replay

    def release(self) -> None:
        if self._is_gpu:
            self._stream.synchronize()
            while self._graphs:
                self._graphs.pop().reset()
            torch.cuda.empty_cache()

    def _host_bytes(self, count: int) -> torch.Tensor:
        """PyTorch does not reuse pinned memory until the copies that involve it have ended."""
        return torch.empty(count, dtype=torch.uint8, device="cpu", pin_memory=self._is_gpu)


@contextmanager
def _sums_in_float32() -> Iterator[None]:
    """Overrides PyTorch's settings for cuBLAS, which belong to the whole process, and then restores them."""
    settings = torch.backends.cuda.matmul
    exact = {
        "fp32_precision": "ieee",
        "allow_bf16_reduced_precision_reduction": False,
        "allow_fp16_reduced_precision_reduction": False,
    }
    with ExitStack() as restoring:
        for name, value in exact.items():
            restoring.callback(setattr, settings, name, getattr(settings, name))
            setattr(settings, name, value)
        yield


def _bytes_of(buffer: Buffer) -> torch.Tensor:
    allocation: torch.Tensor = buffer.allocation.tensor
    return allocation[buffer.offset : buffer.offset + buffer.nbytes]


def _tensor_of(buffer: Buffer) -> torch.Tensor:
    return _bytes_of(buffer).view(getattr(torch, buffer.dtype))

"""The part of NVIDIA's CUDA driver API that loads and launches kernels.

Triton is used only as a compiler. Its own launcher differs from release to release, needs PyTorch in some of them, and
needs a C compiler in all of them. This module imports neither Triton nor a tensor library, so it can also be asked
cheaply whether the host has a GPU.
"""

import ctypes
from collections.abc import Callable, Sequence
from ctypes import byref, c_char_p, c_float, c_int, c_uint, c_uint64, c_void_p
from functools import cache

from engine.backends.triton.device import GpuInfo, Work
from engine.config import EngineError

KernelArgument = c_uint64 | c_int | c_float

# The values of these enumerators are in cuda.h.
_MULTIPROCESSOR_COUNT = 16
_COMPUTE_CAPABILITY_MAJOR = 75
_COMPUTE_CAPABILITY_MINOR = 76
_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN = 97
_FUNCTION_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8


class CudaError(RuntimeError):
    """A call into the CUDA driver has failed."""


class GpuUnavailableError(EngineError):
    """This host's GPU, driver or packages cannot run the triton backend. The message says what would."""


class _LaunchConfig(ctypes.Structure):
    """CUlaunchConfig."""

    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", c_void_p),
        ("attribute_count", c_uint),
    )


def gpu_count() -> int:
    """Returns the number of GPUs that this process may use, which is 0 on a host without NVIDIA's driver."""
    try:
        return _read_integer("cuDeviceGetCount")
    except (OSError, CudaError):
        return 0


def cuda_version() -> tuple[int, int]:
    """Returns the newest CUDA release that the driver supports, such as (12, 6)."""
    version = _read_integer("cuDriverGetVersion")
    return version // 1000, version % 1000 // 10


def describe_gpu(index: int) -> GpuInfo:
    device = _read_integer("cuDeviceGet", index)

    def attribute(name: int) -> int:
        return _read_integer("cuDeviceGetAttribute", name, device)

    arch = 10 * attribute(_COMPUTE_CAPABILITY_MAJOR) + attribute(_COMPUTE_CAPABILITY_MINOR)
    return GpuInfo(arch, attribute(_MULTIPROCESSOR_COUNT), attribute(_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN))


def select_gpu(index: int) -> None:
    """Makes the GPU's primary context, which Paddle and PyTorch use too, current on the calling thread."""
    _call("cuCtxSetCurrent", _primary_context(index))


def synchronize() -> None:
    """Waits for all work on the current GPU, and raises if any kernel has failed."""
    _call("cuCtxSynchronize")


class Kernel:
    """A cubin that has been loaded onto the current GPU, where it stays until the process ends."""

    def __init__(self, cubin: bytes, name: str, threads: int, shared_bytes: int) -> None:
        self._threads, self._shared_bytes = threads, shared_bytes
        module, self._function = c_void_p(), c_void_p()
        _call("cuModuleLoadData", byref(module), cubin)
        _call("cuModuleGetFunction", byref(self._function), module, name.encode())
        _call("cuFuncSetAttribute", self._function, _FUNCTION_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes)

    def bind(self, grid: Sequence[int], arguments: Sequence[KernelArgument], stream: int) -> Work:
        """Returns a function that launches the kernel."""
        config = _LaunchConfig(tuple(grid), (self._threads, 1, 1), self._shared_bytes, stream, None, 0)
        addresses = (c_void_p * len(arguments))(*map(ctypes.addressof, arguments))

        def launch(_kept_alive: object = arguments) -> None:
            _call("cuLaunchKernelEx", byref(config), self._function, addresses, None)

        return launch


@cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL("libcuda.so.1")
    _check(library, "cuInit", library.cuInit(0))
    return library


@cache
def _primary_context(index: int) -> c_void_p:
    context = c_void_p()
    _call("cuDevicePrimaryCtxRetain", byref(context), _read_integer("cuDeviceGet", index))
    return context


def _read_integer(name: str, *arguments: int) -> int:
    """Calls a driver function whose first parameter receives an integer, and returns that integer."""
    result = c_int()
    _call(name, byref(result), *arguments)
    return result.value


def _call(name: str, *arguments: object) -> None:
    library = _library()
    function: Callable[..., int] = getattr(library, name)
    _check(library, name, function(*arguments))


def _check(library: ctypes.CDLL, name: str, status: int) -> None:
    if status != 0:
        description = c_char_p(b"unknown error")
        library.cuGetErrorString(status, byref(description))
        raise CudaError(f"{name} failed with CUDA error {status}: {(description.value or b'').decode()}")

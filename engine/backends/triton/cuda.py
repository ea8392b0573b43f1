"""Compiles kernels with Triton, and launches them on a GPU, on the tensor library's stream."""

import logging
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor, wait
from ctypes import c_float, c_int, c_uint64

import triton
from triton.backends.nvidia.compiler import get_ptxas

from engine.backends.triton import driver
from engine.backends.triton.device import Device, GpuInfo, Work
from engine.backends.triton.driver import GpuUnavailableError
from engine.backends.triton.launch import WARP_SIZE, KernelVariant, Launch, compile_for
from engine.backends.triton.memory import Buffer

MIN_ARCH = 80  # the first architecture with bfloat16 and asynchronous copies
_QUIET_SECONDS = 5  # compiling for longer than this is announced
_SCRATCH_POINTERS = 2  # Triton appends these parameters to every kernel. Our kernels use no scratch memory.
_FIRST_DRIVER_FOR_CUDA = {12: 525, 13: 580}

_loaded_kernels: dict[tuple[int, KernelVariant], driver.Kernel] = {}  # by GPU index; engines in one process share them


def check_gpu(index: int) -> GpuInfo:
    """Describes the GPU, or raises GpuUnavailableError if it or its driver cannot run what Triton compiles."""
    gpu_info = driver.describe_gpu(index)
    if gpu_info.arch < MIN_ARCH:
        raise GpuUnavailableError(
            f"the triton backend needs sm_{MIN_ARCH} (A100, RTX 30) or later, and gpu:{index} is sm_{gpu_info.arch}; "
            'use backend="paddle" or backend="cpu"'
        )
    # A driver loads the binaries of any assembler that has the same major version, or an older one.
    assembler_version = get_ptxas(gpu_info.arch).version
    assembler_major = int(assembler_version.partition(".")[0])
    driver_major, driver_minor = driver.cuda_version()
    if driver_major < assembler_major:
        remedy = f"update the NVIDIA driver to one for CUDA {assembler_major}"
        if assembler_major in _FIRST_DRIVER_FOR_CUDA:
            remedy += f" ({_FIRST_DRIVER_FOR_CUDA[assembler_major]} or later)"
        if driver_major == 12 and gpu_info.arch < 100:
            remedy += ", or run `pip install 'triton<3.9'`, which builds for this GPU with CUDA 12"
        raise GpuUnavailableError(
            f"Triton {triton.__version__} builds sm_{gpu_info.arch} kernels with CUDA {assembler_version}, "
            f"but the driver supports only CUDA {driver_major}.{driver_minor}; {remedy}"
        )
    return gpu_info


class CudaLauncher:
    """The Launcher for a real GPU. It compiles on `threads` threads."""

    def __init__(self, device: Device, threads: int) -> None:
        self._index = int(device.name.partition(":")[2])
        self._stream, self._threads = device.stream, threads
        self.gpu_info = check_gpu(self._index)

    def make_current(self) -> None:
        driver.select_gpu(self._index)

    def compile(self, launches: Iterable[Launch]) -> None:
        variants = {launch.variant for launch in launches}
        missing = [variant for variant in variants if (self._index, variant) not in _loaded_kernels]
        if not missing:
            return
        with ThreadPoolExecutor(self._threads) as pool:
            jobs = [pool.submit(compile_for, self.gpu_info, variant) for variant in missing]
            try:
                if wait(jobs, _QUIET_SECONDS).not_done:
                    logging.getLogger("engine").warning("Compiling the GPU kernels; later starts will skip this.")
                for variant, job in zip(missing, jobs, strict=True):
                    compiled = job.result()
                    threads = WARP_SIZE * compiled.metadata.num_warps
                    kernel = driver.Kernel(compiled.kernel, compiled.name, threads, compiled.metadata.shared)
                    _loaded_kernels[self._index, variant] = kernel
            finally:
                pool.shutdown(cancel_futures=True)

    def bind(self, launch: Launch) -> Work:
        arguments = [_kernel_argument(value) for value in launch.runtime_arguments]
        arguments += [c_uint64(0)] * _SCRATCH_POINTERS
        kernel = _loaded_kernels[self._index, launch.variant]
        return kernel.bind(launch.grid, arguments, self._stream)


def _kernel_argument(value: Buffer | int | float) -> driver.KernelArgument:
    if isinstance(value, Buffer):
        return c_uint64(value.data_ptr())
    return c_float(value) if isinstance(value, float) else c_int(value)

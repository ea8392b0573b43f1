"""Launches compiled kernels on a card, on the device's stream. Triton alone would take torch's, or stream 0."""

import logging
import threading
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from subprocess import SubprocessError
from typing import Any

from triton.backends.nvidia.driver import CudaDriver, CudaLauncher, CudaUtils
from triton.runtime import driver

from engine.backends.triton.device import Card, Device, Work
from engine.backends.triton.launch import Launch, Variant, compile_for
from engine.backends.triton.memory import Buffer
from engine.spec import EngineError

LEAST_ARCH = 80  # the first with bfloat16 and asynchronous copies
_QUIET_SECONDS = 5


class CardLauncher:
    def __init__(self, device: Device, threads: int) -> None:
        try:
            self._utils = _driver().utils
        except (RuntimeError, AssertionError, OSError, SubprocessError) as error:
            raise EngineError(f"Triton needs NVIDIA's driver, a C compiler and Python's headers: {error}") from None
        self._index, self._stream, self._threads = int(device.name.partition(":")[2]), device.stream, threads
        self._thread = threading.local()
        self._compiled: dict[Variant, Any] = {}
        self.enter()
        (major, minor), facts = (
            self._utils.get_device_capability(self._index),
            self._utils.get_device_properties(self._index),
        )
        self.card = Card(10 * major + minor, facts["multiprocessor_count"], facts["max_shared_mem"])
        if self.card.arch < LEAST_ARCH:
            raise EngineError(
                f"the triton backend needs sm_{LEAST_ARCH} (A100, RTX 30) or later, and {device.name} is "
                f'sm_{self.card.arch}; use backend="paddle"'
            )

    def enter(self) -> None:
        """Asking a new thread for its card would make a context on card 0."""
        if not vars(self._thread) or self._utils.get_current_device() != self._index:
            self._utils.set_current_device(self._index)
            self._thread.entered = True

    def prepare(self, launches: Iterable[Launch]) -> None:
        variants = list({launch.variant for launch in launches} - self._compiled.keys())
        with ThreadPoolExecutor(self._threads) as pool:
            jobs = [pool.submit(compile_for, self.card, variant) for variant in variants]
            try:
                if wait(jobs, _QUIET_SECONDS).not_done:
                    logging.getLogger("engine").warning("Compiling the GPU kernels; later starts will skip this.")
                for variant, job in zip(variants, jobs, strict=True):
                    self._compiled[variant] = job.result()
                    job.result()[1, 1, 1]  # loads it onto the card
            finally:
                pool.shutdown(cancel_futures=True)

    def bind(self, launch: Launch) -> Work:
        values = (value.data_ptr() if isinstance(value, Buffer) else value for value in launch.arguments.values())
        return partial(self._compiled[launch.variant][launch.grid], *values, stream=self._stream)


class _Driver(CudaDriver):  # type: ignore[misc]
    """Triton's driver as it is in a process that has not imported torch."""

    def __init__(self) -> None:
        self.utils, self.launcher_cls = CudaUtils(), CudaLauncher
        self.get_current_device, self.get_device_capability = self._get_current_device, self._get_device_capability


def _driver() -> Any:
    if not CudaDriver.is_active():  # which it denies if a torch without CUDA has been imported
        driver.set_active(_Driver())
    return driver.active

"""The backends, and the choice among them. Each is imported only when it is chosen."""

import logging
import warnings
from importlib import util

from engine.backends import gpu
from engine.backends.cpu.build import NoCompilerError
from engine.backends.triton.driver import GpuUnavailableError
from engine.backends.triton.support import UnsupportedByTritonError
from engine.config.errors import EngineError, missing_extra
from engine.program.backend import BackendConfig, RankBackend

warnings.filterwarnings("ignore", "No ccache found")  # Paddle's advice on import; nothing here builds with Paddle


def create_backend(name: str, device: str | None, config: BackendConfig) -> RankBackend:
    try:
        return _select_backend(name, device, config)
    except ModuleNotFoundError as error:  # the cpu backend alone can do without Paddle
        raise EngineError(missing_extra(error)) from None


def _select_backend(name: str, device: str | None, config: BackendConfig) -> RankBackend:
    if name == "auto":
        device = device or _paddle_accelerator()
        if device is None and gpu.torch_gpu_count():
            # PyTorch may be installed for another purpose, so a GPU that we cannot use is no reason to stop.
            try:
                return gpu.create_triton_backend(None, config)
            except (GpuUnavailableError, UnsupportedByTritonError) as error:
                logging.getLogger("engine").warning("The engine runs on the CPU, because %s.", error)
        elif device not in (None, "cpu"):
            return _create_accelerator_backend(device, config)
    if name == "triton":
        try:
            return gpu.create_triton_backend(device, config)
        except UnsupportedByTritonError as error:
            raise UnsupportedByTritonError(f'{error}; use backend="auto", "paddle" or "cpu"') from None
    if name == "paddle":
        return _create_paddle_backend(device, config)
    if device not in (None, "cpu"):
        raise EngineError(f'the cpu backend cannot run on device {device!r}; use backend="auto"')
    from engine.backends.cpu.backend import CpuBackend

    try:
        return CpuBackend(config)
    except NoCompilerError as error:
        if name == "cpu" or config.quantization or not util.find_spec("paddle"):
            raise
        logging.getLogger("engine").warning("%s. Until then the engine uses the much slower paddle backend.", error)
        return _create_paddle_backend(device, config)


def _create_accelerator_backend(device: str | None, config: BackendConfig) -> RankBackend:
    """Returns the triton backend if it can run this model on this device, and otherwise the paddle backend."""
    if gpu.names_nvidia_gpu(device or ""):
        try:
            return gpu.create_triton_backend(device, config)
        except UnsupportedByTritonError as error:
            logging.getLogger("engine").warning("The engine uses the much slower paddle backend, because %s.", error)
    return _create_paddle_backend(device, config)


def _paddle_accelerator() -> str | None:
    """Returns Paddle's default device, unless that is the CPU."""
    if not gpu.has_paddle_gpu_build():
        return None
    from engine.backends.paddle.device import default_device

    device = default_device()
    return None if device == "cpu" else device


def _create_paddle_backend(device: str | None, config: BackendConfig) -> RankBackend:
    if config.quantization:
        raise EngineError(
            f"the paddle backend has no {config.quantization}; use the cpu or triton one, or no quantization"
        )
    from engine.backends.paddle.backend import PaddleBackend

    return PaddleBackend(config, device)

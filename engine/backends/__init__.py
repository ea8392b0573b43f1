"""The backends, and the choice among them. Each is imported only when it is chosen."""

import logging
import warnings
from importlib import metadata

from engine.backends.cpu.build import NoCompilerError
from engine.program.backend import RankBackend, Setup
from engine.spec import EngineError

warnings.filterwarnings("ignore", "No ccache found")  # Paddle's advice on import; nothing here builds with Paddle


def create_backend(name: str, device: str | None, setup: Setup) -> RankBackend:
    if name == "paddle" or (name == "auto" and _wants_paddle(device, setup)):
        return _paddle(device, setup)
    if device not in (None, "cpu"):
        raise EngineError(f'the cpu backend cannot run on device {device!r}; use backend="paddle"')
    from engine.backends.cpu.backend import CpuBackend

    try:
        return CpuBackend(setup)
    except NoCompilerError as error:
        if name == "cpu" or setup.quantization:
            raise
        logging.getLogger("engine").warning("%s. Until then the engine uses the much slower paddle backend.", error)
        return _paddle(device, setup)


def _wants_paddle(device: str | None, setup: Setup) -> bool:
    """Importing Paddle takes seconds, so its package metadata is asked first."""
    if device is not None:
        return device != "cpu"
    if setup.quantization or not any(metadata.distributions(name="paddlepaddle-gpu")):
        return False
    from engine.backends.paddle.backend import has_accelerator

    return has_accelerator()


def _paddle(device: str | None, setup: Setup) -> RankBackend:
    if setup.quantization:
        raise EngineError(f'the paddle backend has no {setup.quantization}; use backend="cpu", or no quantization')
    from engine.backends.paddle.backend import PaddleBackend

    return PaddleBackend(setup, device)

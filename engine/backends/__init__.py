"""The backends, and the choice among them. Each is imported only when it is chosen."""

import logging
import warnings
from importlib import metadata, util

from engine.backends.cpu.build import NoCompilerError
from engine.program.backend import RankBackend, Setup
from engine.spec.errors import EngineError, missing_extra

warnings.filterwarnings("ignore", "No ccache found")  # Paddle's advice on import; nothing here builds with Paddle

_GPU_INSTALL = (
    "in a new environment (the two Paddle packages cannot share one), run `pip install 'paddlepaddle-gpu>=3.3' "
    "-i https://www.paddlepaddle.org.cn/packages/stable/cu126/` and then, in a clone of Paddock, `pip install '.[gpu]'`"
)


def create_backend(name: str, device: str | None, setup: Setup) -> RankBackend:
    try:
        return _choose(name, device, setup)
    except ModuleNotFoundError as error:  # the cpu backend alone can do without Paddle
        raise EngineError(missing_extra(error)) from None


def _choose(name: str, device: str | None, setup: Setup) -> RankBackend:
    if name == "auto" and (device := device or _accelerator()) not in (None, "cpu"):
        name = "triton" if _is_cuda(device) else "paddle"
    if name == "triton":
        return _triton(device, setup)
    if name == "paddle":
        return _paddle(device, setup)
    if device not in (None, "cpu"):
        raise EngineError(f'the cpu backend cannot run on device {device!r}; use backend="auto"')
    from engine.backends.cpu.backend import CpuBackend

    try:
        return CpuBackend(setup)
    except NoCompilerError as error:
        if name == "cpu" or setup.quantization or not util.find_spec("paddle"):
            raise
        logging.getLogger("engine").warning("%s. Until then the engine uses the much slower paddle backend.", error)
        return _paddle(device, setup)


def _accelerator() -> str | None:
    """Importing Paddle takes seconds, so its package metadata is asked first."""
    if not any(metadata.distributions(name="paddlepaddle-gpu")):
        return None
    from engine.backends.paddle.device import default_device

    return default_device()


def _is_cuda(device: str | None) -> bool:
    """Paddle calls AMD's cards gpu too."""
    from engine.backends.paddle.device import is_rocm

    return str(device).partition(":")[0] in ("gpu", "cuda") and not is_rocm()


def _paddle(device: str | None, setup: Setup) -> RankBackend:
    if setup.quantization:
        raise EngineError(
            f"the paddle backend has no {setup.quantization}; use the cpu or triton one, or no quantization"
        )
    from engine.backends.paddle.backend import PaddleBackend

    return PaddleBackend(setup, device)


def _triton(device: str | None, setup: Setup) -> RankBackend:
    from engine.backends.paddle.device import PaddleDevice, cuda_cards, default_device, place

    if device not in (None, "cpu") and not _is_cuda(device):
        raise EngineError(f'the triton backend is for NVIDIA cards, not for device {device!r}; use backend="paddle"')
    if device != "cpu" and not cuda_cards():
        raise EngineError(
            f"the triton backend needs an NVIDIA card, and Paddle sees none. If `nvidia-smi` shows one: {_GPU_INSTALL}"
        )
    if not util.find_spec("triton"):
        raise EngineError(f"the triton backend needs the package triton: {_GPU_INSTALL}")
    from triton import knobs

    from engine.backends.triton.backend import TritonBackend

    if knobs.runtime.interpret != (device == "cpu"):
        raise EngineError(
            'TRITON_INTERPRET=1 and device="cpu" together run the triton backend without a card, slowly, to test it; '
            "give both or neither"
        )
    own = PaddleDevice(place(device or default_device(), setup.card))
    if device == "cpu":
        from engine.backends.triton.interpreter import Interpreter

        return TritonBackend(setup, own, Interpreter())
    from engine.backends.triton.cuda import CardLauncher

    return TritonBackend(setup, own, CardLauncher(own, setup.threads))

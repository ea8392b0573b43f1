"""Creates the triton backend on a tensor library that can reach the GPU: Paddle if it can, and otherwise PyTorch.

Each library takes seconds to import, so it is imported only after cheaper evidence says that it may be needed.
"""

import os
import sys
from contextlib import suppress
from importlib import util

from engine.backends.triton import driver
from engine.backends.triton.device import Device
from engine.backends.triton.driver import GpuUnavailableError
from engine.backends.triton.support import check_program
from engine.config import EngineError
from engine.program.backend import BackendConfig, RankBackend

TRITON_VERSIONS = ">=3.6,<3.10"

_INSTALL_ADVICE = (
    "in a new environment (the two Paddle packages cannot share one), run `pip install 'paddlepaddle-gpu>=3.3' "
    "-i https://www.paddlepaddle.org.cn/packages/stable/cu126/` and then, in a clone of Paddock, "
    "`pip install '.[gpu]'`; or install a CUDA build of PyTorch, and then `pip install '.[gpu-torch]'`"
)


def has_paddle_gpu_build() -> bool:
    """Looks for the package's metadata by its folder's name, because importlib.metadata is slow to import."""
    for folder in sys.path:
        with suppress(OSError):  # an entry of sys.path need not be a folder
            if any(name.lower().startswith("paddlepaddle_gpu-") for name in os.listdir(folder or ".")):  # noqa: PTH208
                return True
    return False


def paddle_gpu_count() -> int:
    if not has_paddle_gpu_build():
        return 0
    from engine.backends.paddle.device import cuda_device_count

    return cuda_device_count()


def torch_gpu_count() -> int:
    if not util.find_spec("torch") or not driver.gpu_count():
        return 0
    from engine.backends.torch.device import gpu_count

    return gpu_count()


def names_nvidia_gpu(device: str) -> bool:
    if device.partition(":")[0] not in ("gpu", "cuda"):
        return False
    if not has_paddle_gpu_build():
        return True
    from engine.backends.paddle.device import is_rocm

    return not is_rocm()  # Paddle calls AMD's GPUs "gpu" too


def create_triton_backend(device: str | None, config: BackendConfig) -> RankBackend:
    """`device` is a GPU, None for the default GPU, or "cpu" for Triton's interpreter."""
    if device not in (None, "cpu") and not names_nvidia_gpu(device or ""):
        raise EngineError(f'the triton backend is for NVIDIA GPUs, not for device {device!r}; use backend="paddle"')
    check_program(config.program)
    tensor_device = _host_device() if device == "cpu" else _gpu_device(device, config.gpu_index)
    _check_triton(interpreted=device == "cpu")
    from engine.backends.triton.backend import TritonBackend

    if device == "cpu":
        from engine.backends.triton.interpreter import Interpreter

        return TritonBackend(config, tensor_device, Interpreter())
    from engine.backends.triton.cuda import CudaLauncher

    return TritonBackend(config, tensor_device, CudaLauncher(tensor_device, config.threads))


def _gpu_device(device: str | None, gpu_index: int) -> Device:
    """A rank takes the GPU that lies `gpu_index` places after `device`."""
    if paddle_gpu_count():
        from engine.backends.paddle.device import PaddleDevice, default_device, resolve_device

        return PaddleDevice(resolve_device(device or default_device(), gpu_index))

    available = torch_gpu_count()
    if not available:
        raise GpuUnavailableError(
            "the triton backend needs an NVIDIA GPU, and neither Paddle nor PyTorch sees one. "
            f"If `nvidia-smi` shows one: {_INSTALL_ADVICE}"
        )
    first = (device or "gpu").partition(":")[2] or "0"
    if not (first.isascii() and first.isdigit()):
        raise EngineError(f"device is {device!r}; expected a name such as 'gpu' or 'gpu:1'")
    index = int(first) + gpu_index
    if index >= available:
        raise EngineError(
            f"PyTorch cannot use device 'gpu:{index}': it sees {available} GPU(s), and each rank takes one. "
            'Lower the index or tensor_parallel_size, or use device="cpu"'
        )
    from engine.backends.torch.device import TorchDevice

    return TorchDevice(f"gpu:{index}")


def _host_device() -> Device:
    if util.find_spec("torch") and not util.find_spec("paddle"):
        from engine.backends.torch.device import TorchDevice

        return TorchDevice("cpu")
    from engine.backends.paddle.device import PaddleDevice

    return PaddleDevice("cpu")


def _check_triton(*, interpreted: bool) -> None:
    install = f"run `pip install 'triton{TRITON_VERSIONS}'`"
    if not util.find_spec("triton"):
        raise GpuUnavailableError(f"the triton backend needs the package triton; {install}")
    import triton
    from packaging.specifiers import SpecifierSet

    if not SpecifierSet(TRITON_VERSIONS).contains(triton.__version__, prereleases=True):
        raise GpuUnavailableError(f"the triton backend does not support Triton {triton.__version__}; {install}")
    if triton.knobs.runtime.interpret != interpreted:
        raise GpuUnavailableError(
            'TRITON_INTERPRET=1 and device="cpu" together run the triton backend without a GPU, slowly, to test it; '
            "give both or neither"
        )

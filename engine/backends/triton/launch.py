"""Describes a kernel launch as plain data, and compiles it for any GPU, whether or not the host has that GPU."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from engine.backends.triton.device import Device, GpuInfo, Work
from engine.backends.triton.memory import ALIGNMENT, Buffer
from engine.config import EngineError

WARP_SIZE = 32
_ELEMENTS_PER_THREAD = 16  # an estimate: enough for a few vector loads, and few enough to stay in registers
_MAX_WARPS = 16
_CONSTEXPR = "constexpr"
_TRITON_TYPES = {
    "float64": "fp64",
    "float32": "fp32",
    "float16": "fp16",
    "bfloat16": "bf16",
    "int32": "i32",
    "uint8": "u8",
}

Argument = Buffer | int | float | str | None


class Parameter(NamedTuple):
    """What the compiler is told about one argument."""

    type: str
    constant: Argument = None  # the value, if the type is constexpr
    is_aligned: bool = False  # for a pointer


class KernelVariant(NamedTuple):
    """Identifies a compiled binary. Launches that have the same variant share one."""

    kernel: Any
    num_warps: int
    num_stages: int
    parameters: tuple[Parameter, ...]


class Launch:
    """A kernel with its grid and its arguments, which are passed by name.

    `num_stages` is the deepest software pipeline that is wanted. A GPU with less shared memory gets fewer stages. A
    kernel that has a NUM_STAGES parameter receives the number there too.
    """

    def __init__(
        self, kernel: Any, grid: tuple[int, ...], *, num_warps: int, num_stages: int = 1, **arguments: Argument
    ) -> None:
        self.kernel = kernel
        self.grid = (*grid, 1, 1)[:3]
        self.num_warps = num_warps
        self.num_stages = num_stages
        if "NUM_STAGES" in kernel.arg_names:
            arguments["NUM_STAGES"] = num_stages
        self.arguments = {name: arguments.pop(name) for name in kernel.arg_names}
        assert not arguments, f"{kernel.__name__} has no parameter named {', '.join(arguments)}"

    @property
    def runtime_arguments(self) -> list[Any]:
        """The arguments that are passed at launch. All others are compiled into the binary."""
        return [value for name, value in self.arguments.items() if not _is_constexpr(name, value)]

    @property
    def variant(self) -> KernelVariant:
        parameters = tuple(_describe_parameter(name, value) for name, value in self.arguments.items())
        return KernelVariant(self.kernel, self.num_warps, self.num_stages, parameters)


@dataclass(frozen=True)
class LibraryCall:
    """Work that the tensor library does in place of a Triton kernel: a cuBLAS matmul or an all-reduce."""

    run: Callable[[Device], None]


Command = Launch | LibraryCall


class Launcher(Protocol):
    """Runs launches, either on a GPU (cuda.py) or in Triton's interpreter (interpreter.py)."""

    gpu_info: GpuInfo

    def make_current(self) -> None:
        """Selects the GPU for the calling thread. Each thread must call this before it launches a kernel."""

    def compile(self, launches: Iterable[Launch]) -> None:
        """Compiles and loads the kernels ahead of time, so that no graph capture and no step has to."""

    def bind(self, launch: Launch) -> Work:
        """Returns a function that runs the launch. Its kernel must be compiled, and its buffers allocated."""


def cdiv(count: int, block: int) -> int:
    """Divides, rounding up."""
    return -(-count // block)


def next_power_of_2(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()


def num_warps_for(num_elements: int) -> int:
    """Returns the number of warps for a program that holds this many elements in registers."""
    num_warps = num_elements // (WARP_SIZE * _ELEMENTS_PER_THREAD)
    return min(max(num_warps, 1), _MAX_WARPS)


def compile_for(gpu_info: GpuInfo, variant: KernelVariant) -> Any:
    """Returns Triton's CompiledKernel with the most pipeline stages that fit the GPU. Triton caches it on disk."""
    signature: dict[str, str] = {}
    constants: dict[str, Argument] = {}
    hints: dict[tuple[int], list[list[str | int]]] = {}
    for index, (name, parameter) in enumerate(zip(variant.kernel.arg_names, variant.parameters, strict=True)):
        signature[name] = parameter.type
        if parameter.type == _CONSTEXPR:
            constants[name] = parameter.constant
        elif parameter.is_aligned:
            hints[(index,)] = [["tt.divisibility", ALIGNMENT]]

    for num_stages in range(variant.num_stages, 0, -1):
        if "NUM_STAGES" in constants:
            constants = constants | {"NUM_STAGES": num_stages}
        source = ASTSource(variant.kernel, signature, constants, hints)
        options = {"num_warps": variant.num_warps, "num_stages": num_stages, "enable_fp_fusion": True}
        compiled = triton.compile(source, GPUTarget("cuda", gpu_info.arch, WARP_SIZE), options)
        if compiled.metadata.shared <= gpu_info.shared_bytes:
            return compiled
    raise EngineError(
        f"at this model's sizes the kernel `{compiled.name}` needs {compiled.metadata.shared} bytes of shared memory, "
        f'but an sm_{gpu_info.arch} GPU has {gpu_info.shared_bytes}; use 16-bit dtypes, or backend="paddle"'
    )


def _is_constexpr(name: str, value: Argument) -> bool:
    return value is None or name.isupper()


def _describe_parameter(name: str, value: Argument) -> Parameter:
    """Describes an argument. Unlike Triton's own launcher, this never specialises on the value of an integer."""
    if _is_constexpr(name, value):
        return Parameter(_CONSTEXPR, constant=value)
    if isinstance(value, Buffer):
        return Parameter(f"*{_TRITON_TYPES[value.dtype]}", is_aligned=value.offset % ALIGNMENT == 0)
    return Parameter("fp32" if isinstance(value, float) else "i32")

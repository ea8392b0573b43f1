"""A kernel's launch as plain data, and its compilation for any card, present or not."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from engine.backends.triton.device import Device, GpuInfo, Work
from engine.backends.triton.memory import ALIGNMENT, Buffer
from engine.config import EngineError

_TYPES = {"float64": "fp64", "float32": "fp32", "float16": "fp16", "bfloat16": "bf16", "int32": "i32", "uint8": "u8"}
_CONSTANT = "constexpr"

Argument = Buffer | int | float | str | None


class Variant(NamedTuple):
    """Launches that have the same variant share one binary."""

    kernel: Any
    warps: int
    stages: int
    parameters: tuple[tuple[str, Any], ...]  # each one's type, and then its value if constant, or if it is aligned


class Launch:
    """Arguments go by name. `stages` is the most that pay; a card with less shared memory gets fewer."""

    def __init__(self, kernel: Any, grid: tuple[int, ...], warps: int = 4, stages: int = 1, **named: Argument) -> None:
        self.kernel, self.grid, self.warps, self.stages = kernel, (*grid, 1, 1)[:3], warps, stages
        named |= {"STAGES": stages} if "STAGES" in kernel.arg_names else {}
        self.arguments = {name: named.pop(name) for name in kernel.arg_names}
        assert not named, f"{kernel.__name__} takes no {', '.join(named)}"

    @property
    def runtime_arguments(self) -> list[Any]:
        """The arguments that are passed at launch. All others are compiled into the binary."""
        return [value for name, value in self.arguments.items() if not _is_constant(name, value)]

    @property
    def variant(self) -> Variant:
        return Variant(self.kernel, self.warps, self.stages, tuple(map(_parameter, self.arguments.items())))


@dataclass(frozen=True)
class Call:
    """Work that the device's library does."""

    work: Callable[[Device], None]


Command = Launch | Call


class Launcher(Protocol):
    gpu_info: GpuInfo

    def enter(self) -> None:
        """Called by each thread before it launches."""

    def prepare(self, launches: Iterable[Launch]) -> None:
        """Compiles these, so that no capture and no step has to."""

    def bind(self, launch: Launch) -> Work:
        """Its memory must have been allocated."""


def blocks(count: int, block: int) -> int:
    return -(-count // block)


def power_of_two(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()


def warps_for(values: int) -> int:
    """For a program that holds that many: sixteen a thread, while there are threads to add."""
    return min(max(values // 512, 1), 16)


def compile_for(gpu_info: GpuInfo, variant: Variant) -> Any:
    """Gives Triton's CompiledKernel, from its cache if it is there."""
    names = variant.kernel.arg_names
    signature = {name: kind for name, (kind, _) in zip(names, variant.parameters, strict=True)}
    constants = {
        name: value for name, (kind, value) in zip(names, variant.parameters, strict=True) if kind == _CONSTANT
    }
    aligned = (index for index, (kind, value) in enumerate(variant.parameters) if kind != _CONSTANT and value)
    hints = {(index,): [["tt.divisibility", ALIGNMENT]] for index in aligned}
    for stages in range(variant.stages, 0, -1):
        source = ASTSource(variant.kernel, signature, constants | dict.fromkeys({"STAGES"} & {*names}, stages), hints)
        options = {"num_warps": variant.warps, "num_stages": stages, "enable_fp_fusion": True}
        compiled = triton.compile(source, GPUTarget("cuda", gpu_info.arch, 32), options)
        if compiled.metadata.shared <= gpu_info.shared_bytes:
            return compiled
    raise EngineError(
        f"at this model's sizes the kernel `{compiled.name}` needs {compiled.metadata.shared} bytes of shared memory, "
        f'and an sm_{gpu_info.arch} card has {gpu_info.shared_bytes}; use 16-bit dtypes, or backend="paddle"'
    )


def _is_constant(name: str, value: Argument) -> bool:
    return value is None or name.isupper()


def _parameter(argument: tuple[str, Argument]) -> tuple[str, Any]:
    """Unlike Triton's own launcher, this makes no variant for the value of an integer."""
    name, value = argument
    if _is_constant(name, value):
        return _CONSTANT, value
    if isinstance(value, Buffer):
        return f"*{_TYPES[value.dtype]}", value.offset % ALIGNMENT == 0
    return "fp32" if isinstance(value, float) else "i32", False

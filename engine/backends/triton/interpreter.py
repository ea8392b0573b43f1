"""Runs the kernels on the host in Triton's interpreter, to test the backend without a GPU.

Importing this module patches the interpreter. Unpatched, it expects PyTorch tensors, does bfloat16 arithmetic on the
raw bits as if they were integers, and truncates when it converts to bfloat16.
"""

import threading
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np
import triton.language as tl
from triton.runtime import interpreter

from engine.backends.triton.device import GpuInfo, Work
from engine.backends.triton.launch import Launch

# The GPU that tiles are chosen for: an A100 with only four SMs, so that grids stay small and tests stay fast.
GPU_INFO = GpuInfo(arch=80, num_sms=4, shared_bytes=163 << 10)

_builder = interpreter.interpreter_builder
_TensorHandle = interpreter.TensorHandle
_TYPES_STORED_AS_BITS = {"bf16": ml_dtypes.bfloat16, "fp8e4nv": ml_dtypes.float8_e4m3fn}
_numpy_dtypes: dict[str, Any] = {}
_interpreter_lock = threading.Lock()  # the interpreter's state is global


class Interpreter:
    """The Launcher for Triton's interpreter."""

    def __init__(self) -> None:
        self.gpu_info = GPU_INFO

    def make_current(self) -> None:
        """Does nothing, because the interpreter can run on any thread."""

    def compile(self, launches: Iterable[Launch]) -> None:
        """Does nothing, because the interpreter runs the kernels' Python source."""

    def bind(self, launch: Launch) -> Work:
        return partial(self.run, launch)

    def run(self, launch: Launch) -> None:
        with _interpreter_lock, np.errstate(all="ignore"):  # padding rows may hold NaN or infinity
            launch.kernel[launch.grid](**launch.arguments)


def _cached_numpy_dtype(dtype: Any, original: Any = interpreter._get_np_dtype) -> Any:
    scalar = dtype.scalar
    if scalar.name not in _numpy_dtypes:
        _numpy_dtypes[scalar.name] = original(scalar)
    return _numpy_dtypes[scalar.name]


def _to_values(handle: Any) -> Any:
    """Returns a tensor's values as an array. bfloat16 and FP8 are widened to float32."""
    real_type = _TYPES_STORED_AS_BITS.get(handle.dtype.scalar.name)
    if real_type is None:
        return handle.data
    return handle.data.view(real_type).astype(np.float32)


def _to_handle(values: Any, dtype: Any) -> Any:
    """Rounds an array to a Triton dtype, and returns it as one of the interpreter's tensors."""
    storage_type = _cached_numpy_dtype(dtype)
    real_type = _TYPES_STORED_AS_BITS.get(dtype.name, storage_type)
    return _TensorHandle(values.astype(real_type).view(storage_type), dtype)


def _cast(source: Any, dtype: Any, rounding: object = None) -> Any:
    return _to_handle(_to_values(source), dtype.scalar)


def _binary_op(left: Any, right: Any, op: Callable[..., Any], original: Any = _builder.binary_op) -> Any:
    if left.dtype.scalar.name == "bf16":
        return _to_handle(op(_to_values(left), _to_values(right)), tl.bfloat16)
    result = original(left, right, op)
    if result.data.dtype == bool:  # the interpreter would label a comparison's result with its operands' type
        return _TensorHandle(result.data, tl.int1)
    return result


def _dot(a: Any, b: Any, acc: Any, *_: object) -> Any:
    return _TensorHandle(_to_values(a).astype(np.float32) @ _to_values(b).astype(np.float32) + acc.data, tl.float32)


# Correct arithmetic in bfloat16 and FP8. Triton 3.6 has no get_bf16.
_builder.cast_impl = _builder.create_fp_to_fp = _cast
_builder.binary_op = _binary_op
_builder.create_dot = _dot
_builder.get_bf16 = lambda value: _to_handle(np.array([value], np.float32), tl.bfloat16)

# Buffers are in host memory already, so nothing is copied from or to a PyTorch device.
interpreter.GridExecutor._init_args_hst = lambda self, args, kwargs: (args, kwargs)
interpreter.GridExecutor._restore_args_dev = lambda *_: None

# Speed. The overflow checks are computed but never read. And the interpreter would patch triton.language again at every
# call of a device function, which would take most of its time, so that is done once here.
_builder.options = replace(_builder.options, sanitize_overflow=False)
interpreter._get_np_dtype = _cached_numpy_dtype
interpreter._patch_lang(_to_handle)
interpreter._patch_lang(tl.zeros.fn)
interpreter._patch_lang = lambda _: interpreter._LangPatchScope()

# Triton 3.6 calls int() on an array of one element here, which NumPy 2.4 refuses.
tl.tensor.__index__ = lambda self: int(self.handle.data.item())

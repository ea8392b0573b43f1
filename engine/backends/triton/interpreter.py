"""Runs the kernels on the host, in Triton's interpreter. Importing this mends the interpreter for that.

It expects torch's tensors, computes with bfloat16's bits as integers, and rounds to it towards zero.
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

GPU_INFO = GpuInfo(80, 4, 163 << 10)  # whose tiles it takes: an A100's, with few enough programs to be quick
_builder, _Handle = interpreter.interpreter_builder, interpreter.TensorHandle
_AS_BITS = {"bf16": ml_dtypes.bfloat16, "fp8e4nv": ml_dtypes.float8_e4m3fn}
_numpy_types: dict[str, Any] = {}
_one_at_a_time = threading.Lock()  # the interpreter's state is global


class Interpreter:
    def __init__(self) -> None:
        self.gpu_info = GPU_INFO

    def enter(self) -> None:
        """Any thread will do."""

    def prepare(self, launches: Iterable[Launch]) -> None:
        """Nothing is compiled."""

    def bind(self, launch: Launch) -> Work:
        return partial(self.run, launch)

    def run(self, launch: Launch) -> None:
        with _one_at_a_time, np.errstate(all="ignore"):  # padding rows hold anything
            launch.kernel[launch.grid](**launch.arguments)


def _numpy_type(dtype: Any, usual: Any = interpreter._get_np_dtype) -> Any:
    scalar = dtype.scalar
    if scalar.name not in _numpy_types:
        _numpy_types[scalar.name] = usual(scalar)
    return _numpy_types[scalar.name]


def _values(handle: Any) -> Any:
    kind = _AS_BITS.get(handle.dtype.scalar.name)
    return handle.data if kind is None else handle.data.view(kind).astype(np.float32)


def _handle(values: Any, dtype: Any) -> Any:
    stored = _numpy_type(dtype)
    return _Handle(values.astype(_AS_BITS.get(dtype.name, stored)).view(stored), dtype)


def _cast(source: Any, dtype: Any, rounding: object = None) -> Any:
    return _handle(_values(source), dtype.scalar)


def _binary(left: Any, right: Any, op: Callable[..., Any], usual: Any = _builder.binary_op) -> Any:
    if left.dtype.scalar.name == "bf16":
        return _handle(op(_values(left), _values(right)), tl.bfloat16)
    result = usual(left, right, op)
    return _Handle(result.data, tl.int1) if result.data.dtype == bool else result  # it would keep the operands' type


def _dot(a: Any, b: Any, total: Any, *_: object) -> Any:
    return _Handle(_values(a).astype(np.float32) @ _values(b).astype(np.float32) + total.data, tl.float32)


_builder.options = replace(_builder.options, sanitize_overflow=False)  # which computes checks that nobody reads
interpreter._get_np_dtype = _numpy_type
_builder.cast_impl = _builder.create_fp_to_fp = _cast
_builder.binary_op, _builder.create_dot = _binary, _dot
_builder.get_bf16 = lambda value: _handle(np.array([value], np.float32), tl.bfloat16)  # Triton 3.6 lacks it
interpreter.GridExecutor._init_args_hst = lambda self, arguments, named: (arguments, named)
interpreter.GridExecutor._restore_args_dev = lambda *_: None
# It would put itself into the language anew for each call of a function, which is most of its time.
interpreter._patch_lang(_handle)
interpreter._patch_lang(tl.zeros.fn)
interpreter._patch_lang = lambda _: interpreter._LangPatchScope()
# Triton 3.6 calls int() on an array of one element here, which NumPy 2.4 refuses.
tl.tensor.__index__ = lambda self: int(self.handle.data.item())

"""Runs single native ops without a model, and has the helpers that the kernel tests share.

Every buffer has exactly the size that it needs, so that AddressSanitizer sees a read or a write past its end.
"""

import ctypes
from contextlib import closing

import ml_dtypes  # noqa: F401 - gives NumPy its bfloat16
import numpy as np
from hypothesis import HealthCheck, settings

from engine.backends.cpu.abi import ACTIVATION_KIND, STEP_STATUS, STORAGE, structs
from engine.backends.cpu.context import ALIGNMENT, NativeContext
from tests.regression.specs import seeded

quick = settings(seeded, max_examples=30, suppress_health_check=[HealthCheck.function_scoped_fixture])

# The relative root-mean-square error of a packed weight, in each format.
WEIGHT_ERROR = {"float32": 0, "float16": 2**-11, "bfloat16": 2**-8, "wint8": 0.007, "wint6": 0.027, "wint4": 0.09}
NUMPY_NAMES = {"fp8": "float8_e4m3fn"}
NO_WINDOW = 2**31 - 1

SILU = structs.Activation(ACTIVATION_KIND["silu"])

libc = ctypes.CDLL(None)


class OpRunner(NativeContext):
    """A native context to which a test adds op structs directly."""

    def __init__(self, threads=2):
        super().__init__(threads)
        self._packed_memory = []

    def pack(self, storage, *parts, mean=None):
        """Packs one matrix, or a gate and an up projection."""
        rows, columns = parts[0].shape
        packed = structs.PackedMatrix(
            storage=STORAGE[storage], rows=rows, columns=columns, gated=len(parts) == 2, mean=address(mean)
        )
        self.allocate_exactly(packed)
        for is_up, part in enumerate(parts):
            source = structs.SourceRows(address(part), storage=STORAGE[part.dtype.name], num_rows=rows, is_up=is_up)
            self.library.engine_pack(self.handle, packed, source)
        return packed

    def allocate_exactly(self, packed):
        memory = ctypes.c_void_p()
        size = ctypes.c_size_t(self.library.engine_packed_bytes(packed))
        assert libc.posix_memalign(ctypes.byref(memory), ctypes.c_size_t(ALIGNMENT), size) == 0
        self._packed_memory.append(memory)
        packed.data = memory.value

    def run(self, chunks=(), sample_requests=()):
        """Runs all ops once, and returns the step's status and the sampled tokens."""
        chunk_array = (structs.Chunk * len(chunks))(*chunks)
        request_array = (structs.SampleRequest * len(sample_requests))(*sample_requests)
        step = structs.Step(
            chunks=chunk_array,
            sample_requests=request_array,
            chunk_count=len(chunks),
            sample_request_count=len(sample_requests),
            end_op=self.num_ops,
        )
        status = self.library.engine_step(self.handle, step)
        return status, [request.token for request in request_array]

    def step(self, *ranges, pages=(None,)):
        """Runs a step with a (start, stop) range and a page table for each sequence. A token's id is its position."""
        tokens = np.arange(max(stop for _, stop in ranges), dtype=np.int32)
        chunks = [
            structs.Chunk(address(tokens), address(page_table), start, stop)
            for (start, stop), page_table in zip(ranges, pages, strict=True)
        ]
        status, _ = self.run(chunks)
        assert status == STEP_STATUS["done"]

    def close(self):
        super().close()
        for memory in self._packed_memory:
            libc.free(memory)


def has_int16_accumulators():
    """Returns whether this build sums bytes in 16 bits. Its wint8 then has a scale for each 64 weights, not 256."""
    matrix = structs.PackedMatrix(storage=STORAGE["wint8"], rows=256, columns=256)
    with closing(OpRunner(threads=1)) as runner:
        bits_per_weight = 8 * runner.library.engine_packed_bytes(matrix) / 256**2
    return {8 + 16 / 64: True, 8 + 16 / 256: False}[bits_per_weight]


def address(values):
    return None if values is None else values.ctypes.data


def normal(random, *shape):
    return random.standard_normal(shape).astype(np.float32)


def rms(values, axis=None):
    return np.sqrt(np.mean(np.square(values, dtype=np.float64), axis=axis, keepdims=axis is not None))


def run_linear(storage, x, parts, gain=None, bias=None, residual=None, eps=0, threads=2, activation=None):
    """Two parts are a gated matrix, whose activation is SiLU unless another is given."""
    activation = activation or (SILU if len(parts) == 2 else structs.Activation())
    out = np.full((len(x), len(parts[0])), np.nan, np.float32)
    with closing(OpRunner(threads)) as runner:
        pointers = map(address, (out, x, gain, bias, residual))
        matrix = runner.pack(storage, *parts)
        runner.add_op(structs.Linear(*pointers, matrix=matrix, norm_eps=eps, activation=activation))
        runner.step((0, len(x)))
    return out


def reference_rope(x, angles, interleaved):
    """Rotates x, which is [positions, heads, head_dim], by `angles`, which is [positions, pairs]."""
    pairs = angles.shape[1]
    if interleaved:
        real, imaginary = np.s_[0 : 2 * pairs : 2], np.s_[1 : 2 * pairs : 2]
    else:
        real, imaginary = np.s_[:pairs], np.s_[pairs : 2 * pairs]
    rotated = (x[..., real] + 1j * x[..., imaginary]) * np.exp(1j * angles)[:, None]
    out = x.copy()
    out[..., real] = rotated.real
    out[..., imaginary] = rotated.imag
    return out

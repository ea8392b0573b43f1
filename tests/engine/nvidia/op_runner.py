"""Runs one op of a loaded model, on inputs of the test's own choice."""

import os
from array import array
from collections import defaultdict

import ml_dtypes
import numpy as np

from engine.backends.triton.launch import Launch
from engine.backends.triton.lowering import Lowering
from engine.program.step import Chunk
from tests.regression.checkpoints import Case

OPTIONS = {
    "backend": "triton",
    "device": "gpu" if os.environ.get("CHECKS_DEVICE") == "gpu" else "cpu",
    "dtype": "float32",
    "skip_tokenizer_init": True,
}
OPTIONS |= {"max_num_seqs": 4, "max_num_batched_tokens": 16, "num_gpu_blocks_override": 64}
MINIMAL_SIZES = {
    "num_hidden_layers": 1,
    "vocab_size": 9,
    "hidden_size": 20,
    "intermediate_size": 7,
}  # for what is not tested
NUMPY_TYPES = {"bfloat16": ml_dtypes.bfloat16, "fp8": ml_dtypes.float8_e4m3fn}
TOLERANCES = {"float32": 2e-5, "float16": 3e-3, "bfloat16": 2e-2}  # as a share of the largest value
TINY = Case(settings=MINIMAL_SIZES | {"num_attention_heads": 2, "num_key_value_heads": 1})


def rounded(values, dtype):
    return np.asarray(values, np.float32).astype(NUMPY_TYPES.get(dtype, dtype)).astype(np.float64)


def assert_close(found, expected, dtype):
    assert found.shape == expected.shape
    assert np.abs(found - expected).max() <= TOLERANCES[dtype] * np.abs(expected).max()


def rms_norm(x, gain, eps):
    return x / np.sqrt((x**2).mean(axis=-1, keepdims=True) + eps) * gain


def chunk(start, stop, pages):
    """The chunk has the same page table in every cache group."""
    table = array("i", pages)
    return Chunk(array("i", [0] * stop), defaultdict(lambda: table), start, stop, 0)


class OpRunner:
    def __init__(self, llm):
        self.backend = llm._engine.backend
        self.plan, self.rng = self.backend._plan, np.random.default_rng(0)
        self.dtype = self.plan.weights.dtype

    def ops(self, kind):
        return [op for op in self.plan.program.ops if isinstance(op, kind)]

    def set_step(self, step):
        """A step of these chunks, or of one with that many tokens."""
        chunks = [chunk(0, step, range(-(-step // 16)))] if isinstance(step, int) else step
        words, (self.bucket,) = self.plan.metadata.build(chunks)
        self.rows = sum(own.stop - own.start for own in chunks)
        self.upload(self.plan.metadata.buffer, words)

    def feed(self, value, values=None):
        """Random values by default. Gives them as the device holds them."""
        buffer = self.plan.buffer(value, self.rows)
        values = rounded(self.rng.standard_normal((self.rows, value.width)) if values is None else values, buffer.dtype)
        self.upload(buffer, values.astype(NUMPY_TYPES.get(buffer.dtype, buffer.dtype)))
        return values

    def run(self, op, following=None):
        """Gives its output. `kernels` then names what it took."""
        self.lowering = Lowering(self.plan, self.bucket)
        commands = list(self.lowering.commands(op, following))
        self.kernels = [own.kernel.__name__ if isinstance(own, Launch) else "library" for own in commands]
        self.launch(commands)
        return self.download(self.plan.buffer(op.out, self.rows)).reshape(self.rows, -1)

    def launch(self, commands):
        with self.backend._on_device():
            self.backend._launcher.compile(own for own in commands if isinstance(own, Launch))
            for command in commands:
                self.backend._bind(command)()

    def upload(self, buffer, values):
        with self.backend._on_device():
            self.backend._device.upload(buffer, values)

    def download(self, buffer):
        with self.backend._on_device():
            return (
                self.backend._device.download(buffer)()
                .view(NUMPY_TYPES.get(buffer.dtype, buffer.dtype))
                .astype(np.float64)
            )

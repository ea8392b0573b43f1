"""Hands a Program to the native machine, op by op, and then runs each step in one call."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from socket import socket

import numpy as np
from numpy.typing import NDArray

from engine.backends.cpu import peers
from engine.backends.cpu.lowering import Lowering
from engine.backends.cpu.machine import Machine
from engine.backends.cpu.packing import PackedWeights, lay_out
from engine.backends.cpu.pages import Pages
from engine.backends.cpu.steps import StepRunner
from engine.config import CacheGroup
from engine.program.backend import BackendConfig, KVRows, RankBackend, Rendezvous
from engine.program.buffers import plan_buffers
from engine.program.ops import MAIN_PROGRAM, Attention, Matrix, Sample
from engine.program.step import Batch, SampleRequest
from engine.program.weights import StoredFormats, WeightSource


class CpuBackend(RankBackend):
    device, supports_async = "cpu", False

    def __init__(self, setup: BackendConfig) -> None:
        self._setup = setup
        self._machine = Machine(setup.threads)
        self._step_runner = StepRunner(self._machine, setup.layout.groups)
        self._plan = plan_buffers(setup.program, setup.budget)
        self._subprograms = setup.program.subprograms
        self._peers = ExitStack()
        self._caches: list[Pages] = []
        self._logits: dict[str, NDArray[np.float32]] = {}  # of each subprogram
        self._last_program = MAIN_PROGRAM
        self.name = f"cpu ({self._machine.instruction_set}, {setup.threads} thread{'s' * (setup.threads > 1)})"
        self.buffer_bytes = self._plan.bytes

    def weight_bytes(self, stored: StoredFormats) -> int:
        return sum(size for _, size in lay_out(self._machine, self._setup, stored).values())

    def device_memory(self) -> None:
        return None

    def join(self, rendezvous: Rendezvous, listener: socket | None) -> None:
        self._peers = peers.join(self._machine, rendezvous, listener)

    def load(
        self, weights: WeightSource, pool_sizes: Mapping[CacheGroup, int], advance: Callable[[float], None]
    ) -> None:
        machine, program, layout = self._machine, self._setup.program, self._setup.layout
        self._weights = PackedWeights(machine, self._setup, weights, advance)
        lowering = Lowering(machine, self._weights, self._plan, layout, pool_sizes)
        for op in program.ops:
            getattr(machine.library, f"engine_add_{type(op).__name__.lower()}")(machine.handle, lowering.lower(op))
        head_dims = {op.layer: op.spec.head_dim for op in program.ops if isinstance(op, Attention)}
        self._caches = [Pages(lowering.caches[layer], head_dims.get(layer)) for layer in range(len(layout.layers))]
        self._logits = {op.subprogram: lowering.buffers[op.logits] for op in program.ops if isinstance(op, Sample)}

    def execute(self, program: str, batch: Batch) -> list[int]:
        self._last_program = program
        return self._step_runner.run(self._subprograms[program], batch)

    def sample(self, sample_requests: Sequence[SampleRequest]) -> list[int]:
        sample_op = self._subprograms[self._last_program][-1:]
        return self._step_runner.run(sample_op, Batch((), sample_requests))

    def logits(self, row: int) -> NDArray[np.float32]:
        logits: NDArray[np.float32] = self._logits[self._last_program][row]
        return logits

    def matrix(self, matrix: Matrix) -> NDArray[np.float32]:
        return self._weights.unpack(matrix)

    def read_kv(self, pages: Sequence[int], tokens: int, group: CacheGroup | None = None) -> list[KVRows]:
        return [self._caches[layer].read(pages, tokens) for layer in self._setup.layout.layers_in(group)]

    def write_kv(self, pages: Sequence[int], rows: Sequence[KVRows], group: CacheGroup | None = None) -> None:
        for layer, layer_rows in zip(self._setup.layout.layers_in(group), rows, strict=True):
            self._caches[layer].write(pages, layer_rows)

    def close(self) -> None:
        self._machine.close()
        self._peers.close()
        self._caches, self._logits = [], {}

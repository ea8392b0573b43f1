"""The CPU backend of one rank. It passes a Program to the kernels at load, and then runs each step in one call."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from socket import socket

import numpy as np
from numpy.typing import NDArray

from engine.backends.cpu.collectives import connect_ranks
from engine.backends.cpu.context import NativeContext
from engine.backends.cpu.lora import PackedAdapter
from engine.backends.cpu.lowering import Lowering
from engine.backends.cpu.packing import PackedWeights, plan_matrices
from engine.backends.cpu.pages import Int16Cache, PagedCache
from engine.backends.cpu.steps import StepRunner
from engine.config import CacheGroup
from engine.program.backend import BackendConfig, KVRows, RankBackend, Rendezvous
from engine.program.buffers import plan_buffers
from engine.program.lora import LoraAdapter
from engine.program.ops import MAIN_PROGRAM, Matrix, Sample
from engine.program.step import Batch, SampleRequest
from engine.program.weights import StoredFormats, WeightSource


class CpuBackend(RankBackend):
    device = "cpu"
    supports_async = False

    def __init__(self, config: BackendConfig) -> None:
        self._config = config
        self._context = NativeContext(config.threads, config.thread_placement)
        self._step_runner = StepRunner(self._context, config.layout.groups)
        self._buffer_plan = plan_buffers(config.program, config.budget)
        self._subprograms: dict[str, range] = {}  # the positions of each one's native ops
        self._rank_connections = ExitStack()
        self._caches: list[PagedCache | Int16Cache] = []
        self._logits: dict[str, NDArray[np.float32]] = {}  # of each subprogram
        self._last_program = MAIN_PROGRAM
        threads = "1 thread" if config.threads == 1 else f"{config.threads} threads"
        self.name = f"cpu ({self._context.instruction_set}, {threads})"
        self.buffer_bytes = self._buffer_plan.bytes

    def weight_bytes(self, stored: StoredFormats) -> int:
        plan = plan_matrices(self._context, self._config, stored)
        return sum(num_bytes for _, num_bytes in plan.values())

    def device_memory(self) -> None:
        return None

    def join(self, rendezvous: Rendezvous, listener: socket | None) -> None:
        self._rank_connections = connect_ranks(self._context, rendezvous, listener)

    def load(
        self, weights: WeightSource, pool_sizes: Mapping[CacheGroup, int], advance: Callable[[float], None]
    ) -> None:
        program = self._config.program
        layout = self._config.layout
        self._weights = PackedWeights(self._context, self._config, weights, advance)
        int8_attention = self._config.int8_attention
        lowering = Lowering(
            self._context, self._weights, self._buffer_plan, layout, pool_sizes, int8_attention=int8_attention
        )
        for name, positions in program.subprograms.items():
            first_native_op = self._context.num_ops
            for position in positions:
                for struct in lowering.lower(program.ops[position]):
                    self._context.add_op(struct)
            self._subprograms[name] = range(first_native_op, self._context.num_ops)
        self._caches = [lowering.caches[layer] for layer in range(len(layout.layers))]
        self.attends_in_int8 = lowering.attends_in_int8
        self._logits = {op.subprogram: lowering.buffers[op.logits] for op in program.ops if isinstance(op, Sample)}
        if self._config.thread_placement:
            for packed in self._weights.packed.values():
                self._context.library.engine_place_matrix(self._context.handle, packed)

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
        return [self._caches[layer].read(pages, tokens) for layer in self._config.layout.layers_in(group)]

    def write_kv(self, pages: Sequence[int], rows: Sequence[KVRows], group: CacheGroup | None = None) -> None:
        for layer, layer_rows in zip(self._config.layout.layers_in(group), rows, strict=True):
            self._caches[layer].write(pages, layer_rows)

    def load_adapter(self, adapter_id: int, adapter: LoraAdapter) -> None:
        self._step_runner.adapters[adapter_id] = PackedAdapter(self._context, self._config.program, adapter)

    def unload_adapter(self, adapter_id: int) -> None:
        del self._step_runner.adapters[adapter_id]

    def close(self) -> None:
        self._step_runner.adapters.clear()
        self._context.close()
        self._rank_connections.close()
        self._caches = []
        self._logits = {}

"""A rank's model as the device will hold it: its memory, and the commands of each graph. Making one needs no device."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import pairwise

from engine.backends.triton.attention import Layer, tilings_of
from engine.backends.triton.device import GpuInfo
from engine.backends.triton.memory import Arena, Buffer
from engine.backends.triton.sampler import Sampler
from engine.backends.triton.table import StepTable
from engine.backends.triton.weights import DeviceWeights
from engine.config import FULL_ATTENTION, CacheGroup
from engine.program import ops
from engine.program.backend import BackendConfig
from engine.program.buffers import plan_buffers
from engine.program.weights import StoredFormats

_STAGING_BYTES = 32 << 20


class Plan:
    def __init__(
        self, setup: BackendConfig, gpu_info: GpuInfo, stored: StoredFormats, pool_sizes: Mapping[CacheGroup, int]
    ) -> None:
        budget, layout = setup.budget, setup.layout
        self.gpu_info, self.program, self.rank = gpu_info, _summing_in_place(setup.program), setup.rank
        self.weights, self.arena, self.pool = DeviceWeights(setup, stored), Arena(), Arena()
        attending = (op for op in self.program.ops if isinstance(op, ops.Attention | ops.MLAAttention))
        self.layers = {op.layer: Layer(op, layout, self.weights.dtype, budget, gpu_info) for op in attending}
        self.caches = {
            index: self.pool.reserve(
                index, pool_sizes[layout.layer_groups[index]] * layer.page * layer.row, layer.stored
            )
            for index, layer in self.layers.items()
        }
        tilings = tilings_of(list(self.layers.values()), budget, gpu_info)
        max_length = setup.max_length
        if FULL_ATTENTION in pool_sizes:
            max_length = min(max_length, pool_sizes[FULL_ATTENTION] * layout.block_size)
        self.table = StepTable(self.arena, tilings, layout, max_length)
        self._buffers, self._exact = plan_buffers(self.program, budget), _float32_values(self.program)
        self.logits = {op.subprogram: op.logits for op in self.program.ops if isinstance(op, ops.Sample)}
        self.sampler = Sampler(self.arena, self.logits[ops.MAIN_PROGRAM].width, budget.max_logit_rows)
        # Weights and pages pass through this. It holds at least a row of any matrix, and a page of any layer.
        matrices = [bank[0] for bank in setup.program.matrix_groups]
        wanted = min(4 * max(matrix.size for matrix in matrices), _STAGING_BYTES)
        least = max(4 * max(matrix.columns for matrix in matrices), layout.page_bytes)
        self.staging = self.arena.reserve("staging", max(wanted, least), "uint8")

    def buffer(self, value: ops.Value, rows: int) -> Buffer:
        index, dtype = self._buffers.index[value], "float32" if value in self._exact else self.weights.dtype
        return self.arena.reserve(index, self._buffers.shapes[index][0] * value.width, dtype)[: rows * value.width]


def _float32_values(program: ops.Program) -> set[ops.Value]:
    """RoPE's angles, a router's scores and choices, and logits. All other values have the weights' dtype."""
    exact = {op.logits for op in program.ops if isinstance(op, ops.Sample)}
    for op in program.ops:
        if isinstance(op, ops.RopeTable | ops.Route | ops.GatherLogits):
            exact.update(ops.values_of(op))
    return exact


def _summing_in_place(program: ops.Program) -> ops.Program:
    """The op before an AllReduce writes its term where the sum will be."""
    rewritten = list(program.ops)
    for position, (term, op) in enumerate(pairwise(program.ops)):
        if isinstance(op, ops.AllReduce):
            assert not isinstance(term, ops.Sample) and term.out is op.x
            rewritten[position : position + 2] = replace(term, out=op.out), replace(op, x=op.out)
    return replace(program, ops=tuple(rewritten))

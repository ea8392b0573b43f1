"""Reserves all of a rank's device memory: weights, activations and the KV cache. Making a plan needs no device."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import pairwise

from engine.backends.triton.attention import AttentionLayer, choose_tilings
from engine.backends.triton.device import GpuInfo
from engine.backends.triton.memory import Allocation, Arena, Buffer
from engine.backends.triton.sampler import Sampler
from engine.backends.triton.step_metadata import StepMetadata
from engine.backends.triton.weights import DeviceWeights
from engine.config import FULL_ATTENTION, CacheGroup
from engine.config.cache import ITEM_BYTES
from engine.program import ops
from engine.program.backend import BackendConfig
from engine.program.buffers import plan_buffers
from engine.program.weights import StoredFormats

# An estimate. A larger staging buffer means fewer copies at load time, and leaves less memory for the KV cache.
_MAX_STAGING_BYTES = 32 << 20


class MemoryPlan:
    """The buffers of one rank. Lowering reserves further ones, so it must be done before anything is allocated."""

    def __init__(
        self,
        config: BackendConfig,
        gpu_info: GpuInfo,
        stored_format: StoredFormats,
        pool_sizes: Mapping[CacheGroup, int],
    ) -> None:
        budget, layout = config.budget, config.layout
        self.gpu_info = gpu_info
        self.rank = config.rank
        self.program = _make_all_reduces_in_place(config.program)
        self.weights = DeviceWeights(config, stored_format)
        self.arena = Arena()  # activations and scratch space
        self.kv_arena = Arena()

        self.layers: dict[int, AttentionLayer] = {}
        self.caches: dict[int, Buffer] = {}
        for op in self.program.ops:
            if isinstance(op, ops.Attention | ops.MLAAttention):
                layer = AttentionLayer(op, layout, self.weights.dtype, budget, gpu_info)
                num_slots = pool_sizes[layout.layer_groups[op.layer]] * layer.page_size
                self.layers[op.layer] = layer
                self.caches[op.layer] = self.kv_arena.reserve(
                    op.layer, num_slots * layer.slot_stride, layer.cache_dtype
                )

        max_length = config.max_length
        if FULL_ATTENTION in pool_sizes:
            max_length = min(max_length, pool_sizes[FULL_ATTENTION] * layout.block_size)
        tilings = choose_tilings(list(self.layers.values()), budget, gpu_info)
        self.metadata = StepMetadata(self.arena, tilings, layout, max_length)

        self._buffer_plan = plan_buffers(self.program, budget)
        self._float32_values = _float32_values(self.program)
        # The logits of each subprogram, by its name.
        self.logits = {op.subprogram: op.logits for op in self.program.ops if isinstance(op, ops.Sample)}
        self.sampler = Sampler(self.arena, self.logits[ops.MAIN_PROGRAM].width, budget.max_logit_rows)
        self.staging = self.arena.reserve("staging", _staging_bytes(config), "uint8")

    def buffer(self, value: ops.Value, rows: int) -> Buffer:
        """Returns the first `rows` rows of a value's buffer."""
        index = self._buffer_plan.index[value]
        max_rows = self._buffer_plan.shapes[index][0]
        dtype = "float32" if value in self._float32_values else self.weights.dtype
        return self.arena.reserve(index, max_rows * value.width, dtype)[: rows * value.width]

    def allocations(self) -> Iterator[Allocation]:
        for arena in self.weights.arena, self.arena, self.kv_arena:
            yield from arena


def _staging_bytes(config: BackendConfig) -> int:
    """Sizes the buffer that weights and KV pages pass through. It holds at least one row of any matrix, or one page."""
    matrices = [group[0] for group in config.program.matrix_groups]
    largest_matrix = ITEM_BYTES["float32"] * max(matrix.size for matrix in matrices)
    longest_row = ITEM_BYTES["float32"] * max(matrix.columns for matrix in matrices)
    return max(min(largest_matrix, _MAX_STAGING_BYTES), longest_row, config.layout.page_bytes)


def _float32_values(program: ops.Program) -> set[ops.Value]:
    """Returns the values that are float32 in any model: RoPE tables, a router's inputs and outputs, and logits."""
    values: set[ops.Value] = set()
    for op in program.ops:
        if isinstance(op, ops.RopeTable | ops.Route | ops.GatherLogits | ops.Sample):
            values.update(ops.values_of(op))
    return values


def _make_all_reduces_in_place(program: ops.Program) -> ops.Program:
    """Rewrites the op before each AllReduce to write directly into the AllReduce's output."""
    rewritten = list(program.ops)
    for position, (producer, op) in enumerate(pairwise(program.ops)):
        if isinstance(op, ops.AllReduce):
            assert not isinstance(producer, ops.Sample) and producer.out is op.x
            rewritten[position] = replace(producer, out=op.out)
            rewritten[position + 1] = replace(op, x=op.out)
    return replace(program, ops=tuple(rewritten))

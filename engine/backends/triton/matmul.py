"""Chooses between cuBLAS and the Triton matmul kernel, picks tile sizes and split-K, and builds the launches.

The constants here are estimates. They come from the compiler's reports of registers and shared memory, not from timing.
"""

from dataclasses import dataclass
from typing import NamedTuple

from engine.backends.triton.device import GpuInfo
from engine.backends.triton.kernels.matmul import matmul, sum_partials
from engine.backends.triton.launch import Command, Launch, LibraryCall, cdiv, next_power_of_2, num_warps_for
from engine.backends.triton.memory import Arena, Buffer
from engine.backends.triton.weights import PACK_BLOCK, PackedWeights

_MEMORY_BOUND_ROWS = 64  # up to this many rows, a matmul should take as long as reading its weights does
_MAX_SPLIT_K = 8  # more splits fill the GPU better, but each adds a partial result to write and read
_SUM_BLOCK = 1024  # the columns for each program of sum_partials, unless it applies a norm


class FusedNorm(NamedTuple):
    """The next op's RMSNorm, which `sum_partials` can apply to this op's output."""

    out: Buffer
    weight: Buffer
    eps: float


class ExpertGroups(NamedTuple):
    """The tokens of each of this rank's experts, as kernels/moe.py lists them."""

    assignments: Buffer
    counts: Buffer
    num_experts: int
    top_k: int
    mean_tokens_per_expert: int


class _TileConfig(NamedTuple):
    block_m: int  # tokens
    block_n: int  # outputs
    block_k: int
    num_warps: int
    num_stages: int
    programs_per_sm: int


@dataclass(frozen=True)
class MatmulLowering:
    """Builds the commands of matmuls for a bucket of `rows` tokens."""

    gpu_info: GpuInfo
    arena: Arena
    rows: int

    def linear(
        self,
        out: Buffer,
        x: Buffer,
        weights: PackedWeights,
        bias: Buffer | None,
        residual: Buffer | None,
        next_norm: FusedNorm | None,
    ) -> tuple[list[Command], bool]:
        """Returns the commands, and whether they apply `next_norm`. They do if they end with `sum_partials` anyway."""
        first: Command
        if self.rows > _MEMORY_BOUND_ROWS and weights.format == x.dtype == out.dtype:
            has_epilogue = bias or residual or weights.gated
            partials = self.arena.reserve("matmul_partials", self.rows * weights.n, x.dtype) if has_epilogue else out
            first = LibraryCall(lambda device: device.matmul(partials, x, weights.values, weights.k))
            if not has_epilogue:
                return [first], False
        else:
            tile = self._choose_tile(weights, x, self.rows)
            m_tiles = cdiv(self.rows, tile.block_m)
            split_k = self._choose_split_k(weights, tile, m_tiles)
            if split_k == 1:
                return [self._launch(out, x, weights, tile, m_tiles, bias=bias, residual=residual)], False
            partials = self.arena.reserve("matmul_partials", self.rows * split_k * weights.n, "float32")
            first = self._launch(partials, x, weights, tile, m_tiles, split_k=split_k)
        last = self.sum_partials(out, partials, weights.n, next_norm, gated=weights.gated, bias=bias, residual=residual)
        return [first, last], next_norm is not None

    def batched(self, out: Buffer, x: Buffer, weights: PackedWeights, num_heads: int) -> Launch:
        """Multiplies each head's share of `x` by that head's matrix."""
        tile = self._choose_tile(weights, x, self.rows)
        m_tiles = cdiv(self.rows, tile.block_m)
        return self._launch(out, x, weights, tile, m_tiles, num_heads=num_heads, x_stride=x.count // self.rows)

    def grouped(self, out: Buffer, x: Buffer, weights: PackedWeights, groups: ExpertGroups) -> Launch:
        """Multiplies each expert's tokens by its matrix. `x` has a row for each token, or for each assignment."""
        tile = self._choose_tile(weights, x, min(2 * groups.mean_tokens_per_expert, self.rows))
        num_assignments = self.rows * groups.top_k
        # Each of these is an upper bound on the tiles of all experts together, however the tokens are routed.
        max_tiles = min(
            num_assignments,
            groups.num_experts + num_assignments // tile.block_m,
            groups.num_experts * cdiv(self.rows, tile.block_m),
        )
        return self._launch(out, x, weights, tile, max_tiles, groups=groups)

    def sum_partials(
        self,
        out: Buffer,
        partials: Buffer,
        n: int,
        next_norm: FusedNorm | None,
        *,
        residual: Buffer | None,
        gated: bool = False,
        bias: Buffer | None = None,
        routes: Buffer | None = None,
        first_expert: int = 0,
        num_local_experts: int = 0,
    ) -> Launch:
        """Sums each token's partial results, which have `n` columns, and applies the epilogue."""
        block = next_power_of_2(n)
        if not next_norm:  # a norm needs the whole row in one program
            block = min(max(block, 2), _SUM_BLOCK)
        return Launch(
            sum_partials,
            (self.rows, cdiv(n, block)),
            num_warps=num_warps_for(2 * block),
            out=out,
            partials=partials,
            routes=routes,
            bias=bias,
            residual=residual,
            norm_out=next_norm.out if next_norm else None,
            norm_weight=next_norm.weight if next_norm else None,
            norm_eps=next_norm.eps if next_norm else None,
            first_expert=first_expert,
            num_local_experts=num_local_experts,
            N=n,
            NUM_PARTIALS=partials.count // (self.rows * n),
            GATED=gated,
            BLOCK=block,
        )

    def _choose_tile(self, weights: PackedWeights, x: Buffer, rows: int) -> _TileConfig:
        """Returns the tile for a matmul of about `rows` rows.

        A memory-bound tile keeps as many weights in flight as still leaves room for a second program on its SM.
        """
        is_float32 = "float32" in (x.dtype, weights.format)
        # The compiler unrolls a short loop over quantised weights, and a large tile then spills registers.
        is_unrolled = weights.scales is not None and weights.k <= 4 * PACK_BLOCK
        max_block_m = _MEMORY_BOUND_ROWS if is_float32 or is_unrolled else 128
        block_m = min(max(next_power_of_2(rows), 16), max_block_m)
        if block_m <= _MEMORY_BOUND_ROWS:
            block_n, max_block_k, num_warps, max_stages, programs_per_sm = 64, 128, 4, 8, 2
        else:
            block_n, max_block_k, num_warps, max_stages, programs_per_sm = 128, 64, 8, 4, 1

        if weights.scales:
            block_k = weights.pack_block
            bytes_per_weight = 2 / weights.slices
        else:
            block_k = min(32 if is_float32 else max_block_k, max(next_power_of_2(weights.k), 16))
            bytes_per_weight = weights.values.item_bytes
        stage_bytes = int(block_k * (block_n * bytes_per_weight + block_m * x.item_bytes))
        stages_that_fit = self.gpu_info.shared_bytes // programs_per_sm // stage_bytes
        num_stages = min(max(stages_that_fit, 3), max_stages)
        return _TileConfig(block_m, block_n, block_k, num_warps, num_stages, programs_per_sm)

    def _choose_split_k(self, weights: PackedWeights, tile: _TileConfig, m_tiles: int) -> int:
        """Returns the number of splits of K, which is more than 1 only if the tiles alone would leave SMs idle."""
        num_programs = m_tiles * cdiv(weights.n, tile.block_n)
        if num_programs >= self.gpu_info.num_sms:
            return 1
        splits_to_fill_gpu = tile.programs_per_sm * self.gpu_info.num_sms // num_programs
        return min(splits_to_fill_gpu, cdiv(weights.k, tile.block_k), _MAX_SPLIT_K)

    def _launch(
        self,
        out: Buffer,
        x: Buffer,
        weights: PackedWeights,
        tile: _TileConfig,
        m_tiles: int,
        *,
        bias: Buffer | None = None,
        residual: Buffer | None = None,
        split_k: int = 1,
        num_heads: int = 1,
        x_stride: int | None = None,
        groups: ExpertGroups | None = None,
    ) -> Launch:
        x_rows = x.count // weights.k
        return Launch(
            matmul,
            (m_tiles, cdiv(weights.n, tile.block_n), num_heads * split_k),
            num_warps=tile.num_warps,
            num_stages=tile.num_stages,
            out=out,
            x=x,
            weights=weights.values,
            scales=weights.scales,
            bias=bias,
            residual=residual,
            expert_assignments=groups.assignments if groups else None,
            expert_counts=groups.counts if groups else None,
            num_tokens=self.rows,
            N=weights.n,
            K=weights.k,
            ROW_STRIDE=weights.row_stride,
            FORMAT=weights.format,
            GROUP_SIZE=weights.group_size,
            SLICES=weights.slices,
            GATED=weights.gated and split_k == 1,  # with split-K, SwiGLU has to wait for the sum
            X_STRIDE=x_stride or weights.k,
            NUM_HEADS=num_heads,
            SPLIT_K=split_k,
            NUM_EXPERTS=groups.num_experts if groups else 0,
            OUT_ROWS_PER_X_ROW=self.rows * groups.top_k // x_rows if groups else 1,
            BLOCK_M=tile.block_m,
            BLOCK_N=tile.block_n,
            BLOCK_K=tile.block_k,
        )

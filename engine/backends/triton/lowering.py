"""Lowers a program's ops to the kernel launches and library calls of one CUDA graph."""

import math
from collections.abc import Iterable, Iterator
from itertools import zip_longest

import numpy as np

from engine.backends.triton.attention import AttentionLowering
from engine.backends.triton.buckets import Bucket
from engine.backends.triton.kernels.copy_rows import copy_rows
from engine.backends.triton.kernels.embedding import embedding
from engine.backends.triton.kernels.moe import group_by_expert, select_experts
from engine.backends.triton.kernels.rms_norm import rms_norm
from engine.backends.triton.kernels.rope import rope_table
from engine.backends.triton.launch import Command, Launch, LibraryCall, cdiv, next_power_of_2, num_warps_for
from engine.backends.triton.matmul import ExpertGroups, FusedNorm, MatmulLowering
from engine.backends.triton.memory import Buffer
from engine.backends.triton.memory_plan import MemoryPlan
from engine.backends.triton.weights import PackedWeights
from engine.program import ops

# Both are estimates, sized for a program of four warps.
_MAX_COPY_BLOCK = 2048  # the columns for each program of a copy or an embedding lookup
_ASSIGNMENT_BLOCK = 1024  # the expert assignments that group_by_expert scans in one iteration


def lower(plan: MemoryPlan, subprogram: str, bucket: Bucket) -> list[Command]:
    """Returns the commands of one bucket's graph."""
    all_ops = [plan.program.ops[position] for position in plan.program.subprograms[subprogram]]
    compute_ops = [op for op in all_ops if not isinstance(op, ops.Sample)]
    split = next(position for position, op in enumerate(compute_ops) if isinstance(op, ops.SelectLogitRows))
    graph_ops = compute_ops[split:] if bucket.kind == "logits" else compute_ops[:split]
    lowering = Lowering(plan, bucket)
    commands: list[Command] = []
    for op, next_op in zip_longest(graph_ops, graph_ops[1:]):
        commands += lowering.commands(op, next_op)
    return commands


def launches_to_compile(plan: MemoryPlan, graphs: Iterable[list[Command]]) -> Iterator[Launch]:
    """Yields the launches of the graphs, and an example of each launch that happens outside a graph."""
    for commands in graphs:
        yield from (command for command in commands if isinstance(command, Launch))
    any_int32_buffer = plan.metadata.buffer
    logits = plan.buffer(plan.logits[ops.MAIN_PROGRAM], 1)
    sampling_launches, _ = plan.sampler.launches(logits, any_int32_buffer, 1, has_drafts=True)
    yield from sampling_launches
    for layer in plan.caches:
        for to_staging in False, True:
            yield copy_pages_launch(plan, layer, any_int32_buffer[:1], to_staging)
    yield from plan.weights.packing_launches(plan.staging)


def copy_pages_launch(plan: MemoryPlan, layer: int, pages: Buffer, to_staging: bool) -> Launch:
    """Returns a launch that copies these pages from a layer's cache to the staging buffer, or the other way."""
    attention = plan.layers[layer]
    cache = plan.caches[layer]
    page_bytes = attention.page_size * attention.slot_stride * cache.item_bytes
    if to_staging:
        return _copy_launch(plan.staging, cache.view("uint8"), pages.count, page_bytes, x_rows=pages)
    return _copy_launch(cache.view("uint8"), plan.staging, pages.count, page_bytes, out_rows=pages)


def embedding_launch(
    out: Buffer, tokens: Buffer, sampled: Buffer, table: PackedWeights, first_token: int = 0, scale: float = 1.0
) -> Launch:
    block = min(next_power_of_2(table.k), _MAX_COPY_BLOCK)
    return Launch(
        embedding,
        (out.count // table.k, cdiv(table.k, block)),
        num_warps=num_warps_for(block),
        out=out,
        tokens=tokens,
        sampled=sampled,
        weights=table.values,
        scales=table.scales,
        first_token=first_token,
        output_scale=float(scale),
        N=table.n,
        K=table.k,
        ROW_STRIDE=table.row_stride,
        FORMAT=table.format,
        GROUP_SIZE=table.group_size,
        PACK_BLOCK=table.pack_block,
        SLICES=table.slices,
        BLOCK=block,
    )


def _copy_launch(
    out: Buffer,
    x: Buffer,
    num_rows: int,
    out_width: int,
    *,
    out_rows: Buffer | None = None,
    x_rows: Buffer | None = None,
    x_width: int | None = None,
    first_column: int = 0,
) -> Launch:
    block = min(next_power_of_2(out_width), _MAX_COPY_BLOCK)
    return Launch(
        copy_rows,
        (num_rows, cdiv(out_width, block)),
        num_warps=num_warps_for(block),
        out=out,
        x=x,
        out_rows=out_rows,
        x_rows=x_rows,
        OUT_WIDTH=out_width,
        X_WIDTH=out_width if x_width is None else x_width,
        FIRST_COLUMN=first_column,
        BLOCK=block,
    )


class Lowering:
    """Lowers the ops of one graph. They must be passed to `commands` in program order."""

    def __init__(self, plan: MemoryPlan, bucket: Bucket) -> None:
        self._plan = plan
        self._weights = plan.weights
        self._metadata = plan.metadata
        self._rows = bucket.rows
        self._has_prefill = bucket.kind == "mixed"
        self._matmuls = MatmulLowering(plan.gpu_info, plan.arena, bucket.rows)
        # There is one buffer of normalised activations for each width, and this records what it holds. So a norm is
        # not repeated if the previous op has fused it, or if two ops share it, as a router and its experts do.
        self._normed_contents: dict[int, tuple[ops.Value, ops.Norm]] = {}

    def commands(self, op: ops.ComputeOp, next_op: ops.ComputeOp | None) -> Iterator[Command]:
        """Yields the commands of `op`. They may also apply the input norm of `next_op`."""
        out = self._buffer(op.out)
        match op:
            case ops.Embed():
                tokens, table = self._metadata["tokens"], self._weights[op.table]
                yield embedding_launch(out, tokens, self._plan.sampler.sampled, table, op.first_token, op.scale)
            case ops.RopeTable():
                yield self._rope_table(op, out)
            case ops.Linear():
                yield from self._linear(op, out, next_op)
            case ops.HeadLinear():
                yield self._matmuls.batched(out, self._buffer(op.x), self._weights[op.heads[0]], len(op.heads))
            case ops.RMSNorm():
                yield self._rms_norm(out, op.x, op.norm, op.residual)
            case ops.Attention():
                qkv = self._buffer(op.qkv)
                yield from self._attention(op.layer).attention(op, out, qkv, self._optional_buffer(op.rope_table))
            case ops.MLAAttention():
                inputs = map(self._buffer, (op.absorbed, op.queries, op.compressed_kv, op.rope_table))
                yield from self._attention(op.layer).mla(op, out, *inputs)
            case ops.Route():
                yield self._route(op, out)
            case ops.Experts():
                yield from self._experts(op, out, next_op)
            case ops.SelectLogitRows():
                yield self._gather_rows(out, op.x, self._metadata["logit_rows"])
            case ops.LoadHiddenStates():
                yield self._gather_rows(out, op.x, self._metadata["hidden_state_rows"])
            case ops.AllReduce():
                yield LibraryCall(lambda device: device.all_reduce(out))
            case ops.GatherLogits():
                # Each rank pads its shard with zeros. The sum then gives every rank all logits, so each can sample.
                first_column = sum(op.widths[: self._plan.rank])
                shard = self._buffer(op.x)
                yield _copy_launch(out, shard, self._rows, op.out.width, x_width=op.x.width, first_column=first_column)
                yield LibraryCall(lambda device: device.all_reduce(out))
            case _:
                raise AssertionError(f"support.py should have refused a program with {type(op).__name__}")

    def normed_buffer(self, x: ops.Value) -> Buffer:
        """Returns the buffer that receives the RMSNorm of `x`."""
        return self._plan.arena.reserve(("normed", x.width), self._rows * x.width, self._weights.dtype)

    def _rope_table(self, op: ops.RopeTable, out: Buffer) -> Launch:
        pairs = len(op.rope.frequencies)
        cycles = self._weights.constant(op.rope, pairs, "float64", lambda _: np.array(op.rope.frequencies) / math.tau)
        return Launch(
            rope_table,
            (self._rows,),
            num_warps=1,
            out=out,
            positions=self._metadata["positions"],
            cycles_per_position=cycles,
            magnitude=float(op.rope.magnitude),
            PAIRS=pairs,
            BLOCK=next_power_of_2(pairs),
        )

    def _linear(self, op: ops.Linear, out: Buffer, next_op: ops.ComputeOp | None) -> Iterator[Command]:
        yield from self._ensure_normed(op.x, op.norm)
        x = self.normed_buffer(op.x) if op.norm else self._buffer(op.x)
        weights = self._weights[op.matrix]
        next_norm = None if weights.gated else self._fusable_norm(op, next_op)
        residual = self._optional_buffer(op.residual)
        commands, fused_norm = self._matmuls.linear(out, x, weights, self._weights.bias(op), residual, next_norm)
        yield from commands
        if fused_norm:
            self._record_fused_norm(next_op)

    def _route(self, op: ops.Route, out: Buffer) -> Launch:
        moe = op.moe
        return Launch(
            select_experts,
            (self._rows,),
            num_warps=num_warps_for(next_power_of_2(moe.experts)),
            routes=out,
            logits=self._buffer(op.x),
            correction_bias=self._weights.vector(op.bias) if op.bias else None,
            min_weight_sum=moe.norm_floor or None,
            routed_scale=float(moe.scale),
            NUM_EXPERTS=moe.experts,
            TOP_K=moe.active,
            NUM_GROUPS=moe.groups,
            TOP_K_GROUPS=moe.active_groups,
            SOFTMAX=moe.scoring == "softmax",
        )

    def _experts(self, op: ops.Experts, out: Buffer, next_op: ops.ComputeOp | None) -> Iterator[Command]:
        """Groups the tokens by expert, runs two grouped GEMMs, and sums each token's weighted outputs."""
        num_local_experts = len(op.ups)
        routes = self._buffer(op.routes)
        hidden = self._buffer(op.hidden)
        expert_outputs = self._buffer(op.expert_outputs)
        if num_local_experts:
            groups = ExpertGroups(
                assignments=self._plan.arena.reserve("expert_assignments", num_local_experts * self._rows, "int32"),
                counts=self._plan.arena.reserve("expert_counts", num_local_experts, "int32"),
                num_experts=num_local_experts,
                top_k=op.moe.active,
                mean_tokens_per_expert=cdiv(self._rows * op.moe.active, op.moe.experts),
            )
            yield Launch(
                group_by_expert,
                (num_local_experts,),
                num_warps=4,
                expert_assignments=groups.assignments,
                expert_counts=groups.counts,
                routes=routes,
                num_real_tokens=self._metadata["num_tokens" if op.x.rows == "tokens" else "num_logit_rows"],
                first_expert=op.first_expert,
                num_tokens=self._rows,
                TOP_K=groups.top_k,
                BLOCK=_ASSIGNMENT_BLOCK,
            )
            yield from self._ensure_normed(op.x, op.norm)
            yield self._matmuls.grouped(hidden, self.normed_buffer(op.x), self._weights[op.ups[0]], groups)
            yield self._matmuls.grouped(expert_outputs, hidden, self._weights[op.downs[0]], groups)

        next_norm = self._fusable_norm(op, next_op)
        yield self._matmuls.sum_partials(
            out,
            expert_outputs,
            op.out.width,
            next_norm,
            residual=self._optional_buffer(op.residual),
            routes=routes,
            first_expert=op.first_expert,
            num_local_experts=num_local_experts,
        )
        if next_norm:
            self._record_fused_norm(next_op)

    def _attention(self, layer: int) -> AttentionLowering:
        plan = self._plan
        return AttentionLowering(
            plan.layers[layer],
            plan.caches[layer],
            plan.metadata,
            plan.weights,
            plan.arena,
            self._rows,
            self._has_prefill,
        )

    def _gather_rows(self, out: Buffer, x: ops.Value, row_indices: Buffer) -> Launch:
        all_rows = self._plan.buffer(x, self._metadata.tilings.budget.max_step_tokens)
        return _copy_launch(out, all_rows, self._rows, x.width, x_rows=row_indices)

    def _rms_norm(self, out: Buffer, x: ops.Value, norm: ops.Norm, residual: ops.Value | None = None) -> Launch:
        block = next_power_of_2(x.width)
        return Launch(
            rms_norm,
            (self._rows,),
            num_warps=num_warps_for(block),
            out=out,
            x=self._buffer(x),
            weight=self._weights.vector(norm.gain),
            residual=self._optional_buffer(residual),
            eps=norm.eps,
            WIDTH=x.width,
            BLOCK=block,
        )

    def _ensure_normed(self, x: ops.Value, norm: ops.Norm | None) -> Iterator[Launch]:
        """Yields the launch that fills `normed_buffer(x)`, unless that buffer already holds this norm of `x`."""
        if norm and self._normed_contents.get(x.width) != (x, norm):
            self._normed_contents[x.width] = (x, norm)
            yield self._rms_norm(self.normed_buffer(x), x, norm)

    def _fusable_norm(self, op: ops.ComputeOp, next_op: ops.ComputeOp | None) -> FusedNorm | None:
        """Returns the norm that the next op applies to this op's output, if there is one."""
        if isinstance(next_op, ops.Linear) and next_op.x is op.out and next_op.norm:
            return FusedNorm(self.normed_buffer(op.out), self._weights.vector(next_op.norm.gain), next_op.norm.eps)
        return None

    def _record_fused_norm(self, next_op: ops.ComputeOp | None) -> None:
        assert isinstance(next_op, ops.Linear) and next_op.norm
        self._normed_contents[next_op.x.width] = (next_op.x, next_op.norm)

    def _buffer(self, value: ops.Value) -> Buffer:
        return self._plan.buffer(value, self._rows)

    def _optional_buffer(self, value: ops.Value | None) -> Buffer | None:
        return self._buffer(value) if value else None

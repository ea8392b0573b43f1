"""From a program's ops to the commands of one graph."""

import math
from collections.abc import Iterable, Iterator
from typing import assert_never

import numpy as np

from engine.backends.triton.attention import Attending
from engine.backends.triton.buckets import Bucket
from engine.backends.triton.kernels import routing
from engine.backends.triton.kernels import rows as by_row
from engine.backends.triton.launch import Argument, Call, Command, Launch, blocks, power_of_two, warps_for
from engine.backends.triton.memory import Buffer
from engine.backends.triton.plan import Plan
from engine.backends.triton.products import Choices, NextNorm, Products
from engine.backends.triton.weights import Packed
from engine.program import ops

_ROW_BLOCK = 2048
_CHOICES_BLOCK = 1024


def lower(plan: Plan, subprogram: str, bucket: Bucket) -> list[Command]:
    own = [
        op
        for position in plan.program.subprograms[subprogram]
        if not isinstance(op := plan.program.ops[position], ops.Sample)
    ]
    select = next(position for position, op in enumerate(own) if isinstance(op, ops.SelectLogitRows))
    chosen, lowering = own[select:] if bucket.kind == "logits" else own[:select], Lowering(plan, bucket)
    pairs = zip(chosen, [*chosen[1:], None], strict=True)
    return [command for op, following in pairs for command in lowering.commands(op, following)]


def every_launch(plan: Plan, graphs: Iterable[list[Command]]) -> Iterator[Launch]:
    """Those of the graphs, and one of each kind that is made outside them."""
    yield from (command for commands in graphs for command in commands if isinstance(command, Launch))
    words = plan.table.buffer
    yield from plan.sampler.launches(plan.buffer(plan.logits[ops.MAIN_PROGRAM], 1), words, 1, drafts=True)[0]
    yield from (move_pages(plan, layer, words[:1], reading) for layer in plan.caches for reading in (False, True))
    yield from plan.weights.usual_launches(plan.staging)


def move_pages(plan: Plan, layer: int, pages: Buffer, reading: bool) -> Launch:
    """From a layer's cache to the staging buffer, or back."""
    own, cache = plan.layers[layer], plan.caches[layer]
    shape = pages.count, own.page * own.row * cache.item_bytes
    if reading:
        return _copy(plan.staging, cache.view("uint8"), *shape, sources=pages)
    return _copy(cache.view("uint8"), plan.staging, *shape, targets=pages)


def embed(out: Buffer, tokens: Buffer, sampled: Buffer, table: Packed, first: int = 0, scale: float = 1.0) -> Launch:
    block = min(power_of_two(table.k), _ROW_BLOCK)
    named: dict[str, Argument] = {
        "out": out,
        "tokens": tokens,
        "sampled": sampled,
        "first": first,
        "scale": float(scale),
    }
    named |= {"table": table.values, "scales": table.scales, "FORMAT": table.format, "GROUP": table.group}
    named |= {"N": table.n, "K": table.k, "STRIDE": table.stride, "RUN": table.run, "PIECES": table.pieces}
    return Launch(
        by_row.embed, (out.count // table.k, blocks(table.k, block)), warps_for(block), 1, BLOCK=block, **named
    )


def _copy(out: Buffer, x: Buffer, rows: int, total: int, **given: Argument) -> Launch:
    block = min(power_of_two(total), _ROW_BLOCK)
    named: dict[str, Argument] = {"out": out, "x": x, "targets": None, "sources": None, "FIRST": 0, "BLOCK": block}
    named |= {"OUT": total, "WIDTH": total} | given
    return Launch(by_row.copy, (rows, blocks(total, block)), warps_for(block), 1, **named)


class Lowering:
    def __init__(self, plan: Plan, bucket: Bucket) -> None:
        self._plan, self._kind, self._rows = plan, bucket.kind, bucket.rows
        self._weights, self._table = plan.weights, plan.table
        self._products = Products(plan.gpu_info, plan.arena, bucket.rows)
        # What the buffer for normalised values of each width holds. A router and its experts share one, for instance.
        self._normed: dict[int, tuple[ops.Value, ops.Norm]] = {}

    def commands(self, op: ops.ComputeOp, following: ops.ComputeOp | None) -> Iterator[Command]:
        plan, rows, out = self._plan, self._rows, self._buffer(op.out)
        match op:
            case ops.Embed():
                yield embed(
                    out, self._table["tokens"], plan.sampler.sampled, self._weights[op.table], op.first_token, op.scale
                )
            case ops.RopeTable():
                yield self._rope_table(op, out)
            case ops.Linear():
                yield from self._normalise_once(op.x, op.norm)
                x, matrix = self.normed_buffer(op.x) if op.norm else self._buffer(op.x), self._weights[op.matrix]
                norm = None if matrix.gated else self._next_norm(op, following)
                last = self._weights.bias(op), self._optional(op.residual), norm
                commands, normed = self._products.linear(out, x, matrix, *last)
                yield from commands
                if normed:
                    self._note_norm(following)
            case ops.HeadLinear():
                yield self._products.each_head(out, self._buffer(op.x), self._weights[op.heads[0]], len(op.heads))
            case ops.RMSNorm():
                yield self._normalise(out, op.x, op.norm, op.residual)
            case ops.Attention():
                yield from self._attending(op).heads(op, out, self._buffer(op.qkv), self._optional(op.rope_table))
            case ops.MLAAttention():
                inputs = map(self._buffer, (op.absorbed, op.queries, op.compressed_kv, op.rope_table))
                yield from self._attending(op).latents(op, out, *inputs)
            case ops.Route():
                yield self._route(op, out)
            case ops.Experts():
                yield from self._experts(op, out, following)
            case ops.SelectLogitRows() | ops.LoadHiddenStates():
                sources = self._table["selected" if isinstance(op, ops.SelectLogitRows) else "recalled"]
                x = plan.buffer(op.x, plan.table.tilings.budget.max_step_tokens)
                yield _copy(out, x, rows, op.x.width, sources=sources)
            case ops.AllReduce():
                yield Call(lambda device: device.all_reduce(out))
            case ops.GatherLogits():  # a sum of shares that do not overlap, so that every rank has all logits
                first = sum(op.widths[: plan.rank])
                yield _copy(out, self._buffer(op.x), rows, op.out.width, WIDTH=op.x.width, FIRST=first)
                yield Call(lambda device: device.all_reduce(out))
            case _:
                assert_never(op)

    def _rope_table(self, op: ops.RopeTable, out: Buffer) -> Launch:
        pairs = len(op.rope.frequencies)
        turns = self._weights.constant(op.rope, pairs, "float64", lambda _: np.array(op.rope.frequencies) / math.tau)
        named: dict[str, Argument] = {"positions": self._table["positions"], "magnitude": float(op.rope.magnitude)}
        return Launch(
            by_row.rope_table,
            (self._rows,),
            1,
            1,
            out=out,
            turns=turns,
            PAIRS=pairs,
            BLOCK=power_of_two(pairs),
            **named,
        )

    def _route(self, op: ops.Route, out: Buffer) -> Launch:
        moe = op.moe
        named: dict[str, Argument] = {"out": out, "logits": self._buffer(op.x), "scale": float(moe.scale)}
        named |= {"bias": self._weights.vector(op.bias) if op.bias else None, "floor": moe.norm_floor or None}
        named |= {"EXPERTS": moe.experts, "ACTIVE": moe.active, "SOFTMAX": moe.scoring == "softmax"}
        named |= {"GROUPS": moe.groups, "ACTIVE_GROUPS": moe.active_groups}
        return Launch(routing.route, (self._rows,), warps_for(power_of_two(moe.experts)), 1, **named)

    def _experts(self, op: ops.Experts, out: Buffer, following: ops.ComputeOp | None) -> Iterator[Command]:
        rows, held, active, arena = self._rows, len(op.ups), op.moe.active, self._plan.arena
        routes, hidden, parts = map(self._buffer, (op.routes, op.hidden, op.expert_outputs))
        if held:
            members, counts = arena.reserve("members", held * rows, "int32"), arena.reserve("counts", held, "int32")
            named: dict[str, Argument] = {
                "members": members,
                "counts": counts,
                "routes": routes,
                "first": op.first_expert,
            }
            named |= {"live_rows": self._table[f"live {op.x.rows}"], "rows": rows, "ACTIVE": active}
            yield Launch(routing.enlist, (held,), 4, 1, BLOCK=_CHOICES_BLOCK, **named)
            yield from self._normalise_once(op.x, op.norm)
            choices = Choices(members, counts, held, active, blocks(rows * active, op.moe.experts))
            yield self._products.each_expert(hidden, self.normed_buffer(op.x), self._weights[op.ups[0]], choices)
            yield self._products.each_expert(parts, hidden, self._weights[op.downs[0]], choices)
        norm, residual = self._next_norm(op, following), self._optional(op.residual)
        yield self._products.finish(
            out,
            parts,
            op.out.width,
            False,
            norm,
            routes=routes,
            residual=residual,
            first_expert=op.first_expert,
            experts=held,
        )
        if norm:
            self._note_norm(following)

    def _attending(self, op: ops.Attention | ops.MLAAttention) -> Attending:
        plan, mixed = self._plan, self._kind == "mixed"
        return Attending(
            plan.layers[op.layer], plan.caches[op.layer], plan.table, plan.weights, plan.arena, self._rows, mixed
        )

    def _normalise(self, out: Buffer, x: ops.Value, norm: ops.Norm, residual: ops.Value | None = None) -> Launch:
        block = power_of_two(x.width)
        named: dict[str, Argument] = {"out": out, "x": self._buffer(x), "residual": self._optional(residual)}
        named |= {"gain": self._weights.vector(norm.gain), "eps": norm.eps, "WIDTH": x.width, "BLOCK": block}
        return Launch(by_row.normalise, (self._rows,), warps_for(block), 1, **named)

    def _normalise_once(self, x: ops.Value, norm: ops.Norm | None) -> Iterator[Launch]:
        if norm and self._normed.get(x.width) != (x, norm):
            self._normed[x.width] = x, norm
            yield self._normalise(self.normed_buffer(x), x, norm)

    def _next_norm(self, op: ops.ComputeOp, following: ops.ComputeOp | None) -> NextNorm | None:
        if isinstance(following, ops.Linear) and following.x is op.out and following.norm:
            return NextNorm(self.normed_buffer(op.out), self._weights.vector(following.norm.gain), following.norm.eps)
        return None

    def _note_norm(self, following: ops.ComputeOp | None) -> None:
        assert isinstance(following, ops.Linear) and following.norm
        self._normed[following.x.width] = following.x, following.norm

    def normed_buffer(self, x: ops.Value) -> Buffer:
        return self._plan.arena.reserve(("normed", x.width), self._rows * x.width, self._weights.dtype)

    def _buffer(self, value: ops.Value) -> Buffer:
        return self._plan.buffer(value, self._rows)

    def _optional(self, value: ops.Value | None) -> Buffer | None:
        return self._buffer(value) if value else None

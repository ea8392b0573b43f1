"""Lets LoRA adapters add to a program's projections, and arranges an adapter's factors for each fused projection."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from engine.config import DimShard
from engine.program import ops


class LoraFactors(NamedTuple):
    """The adapter adds up @ (down @ x) to a matrix's product with x. PEFT calls these two lora_B and lora_A."""

    down: NDArray[np.float32]  # [rank, inputs]
    up: NDArray[np.float32]  # [outputs, rank], with the adapter's scaling included


# An adapter's factors, by the name of the tensor that they belong to.
LoraAdapter = Mapping[str, LoraFactors]


def with_lora(program: ops.Program) -> ops.Program:
    """Returns the program with room for an adapter's update in every projection but the head."""
    logits = {op.logits for op in program.ops if isinstance(op, ops.Sample)}
    logits |= {op.x for op in program.ops if isinstance(op, ops.GatherLogits)}
    adapted: list[ops.Op] = []
    for op in program.ops:
        if isinstance(op, ops.Linear) and op.out not in logits:
            op = replace(op, lora_update=ops.Value(op.matrix.size // op.matrix.columns, op.out.rows))
        adapted.append(op)
    return replace(program, ops=tuple(adapted))


def adapted_ops(program: ops.Program) -> list[ops.Linear]:
    return [op for op in program.ops if isinstance(op, ops.Linear) and op.lora_update]


def output_and_input_shards(part: ops.Tensor) -> tuple[DimShard, DimShard]:
    outputs, inputs = part.shards[::-1] if part.transposed else part.shards
    return outputs, inputs


def fused_factors(matrix: ops.Matrix, adapter: LoraAdapter) -> LoraFactors | None:
    """Returns one pair of factors for this rank's shard of a fused matrix, or None if the adapter leaves it alone.

    `down` stacks the factors of the adapted tensors, and each part's rows of `up` read only its own tensor's ranks.
    """
    names = list(dict.fromkeys(part.name for part in matrix.parts if part.name in adapter))
    if not names:
        return None
    columns = output_and_input_shards(matrix.parts[0])[1].indices
    down = np.concatenate([adapter[name].down[:, columns.start : columns.stop] for name in names])
    first_ranks = dict(zip(names, np.cumsum([0, *(len(adapter[name].down) for name in names)]), strict=False))
    blocks = []
    for part in matrix.parts:
        block = np.zeros((part.shape[0], len(down)), np.float32)
        if part.name in adapter:
            rows = output_and_input_shards(part)[0].indices
            up = adapter[part.name].up[rows.start : rows.stop]
            block[:, first_ranks[part.name] : first_ranks[part.name] + up.shape[1]] = up
        blocks.append(block)
    return LoraFactors(down, np.concatenate(blocks))

"""Computes what LoRA adapters add to a projection."""

from collections.abc import Sequence

import numpy as np
import paddle

from engine.program.lora import LoraAdapter, adapted_ops, fused_factors
from engine.program.ops import Linear, Matrix, Program
from engine.program.step import NO_ADAPTER, Chunk


class LoraAdapters:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._factors: dict[int, dict[Matrix, list[paddle.Tensor]]] = {}  # each adapter's `down` and `up`

    def load(self, adapter_id: int, adapter: LoraAdapter) -> None:
        self._factors[adapter_id] = {}
        for op in adapted_ops(self._program):
            factors = fused_factors(op.matrix, adapter)
            if factors:
                self._factors[adapter_id][op.matrix] = [paddle.to_tensor(factor) for factor in factors]

    def unload(self, adapter_id: int) -> None:
        del self._factors[adapter_id]

    def update(self, op: Linear, x: paddle.Tensor, chunks: Sequence[Chunk]) -> paddle.Tensor | None:
        """Returns what each row's adapter adds to the product of the op's matrix and x."""
        if not op.lora_update:
            return None
        row_counts = [chunk.logit_rows if op.x.rows == "logits" else chunk.stop - chunk.start for chunk in chunks]
        adapter_of_row = np.repeat([chunk.adapter for chunk in chunks], row_counts)
        total = paddle.zeros([len(x), op.lora_update.width])
        for adapter_id in np.unique(adapter_of_row):
            if adapter_id != NO_ADAPTER and op.matrix in self._factors[adapter_id]:
                down, up = self._factors[adapter_id][op.matrix]
                rows = paddle.to_tensor(np.flatnonzero(adapter_of_row == adapter_id))
                reduced = paddle.matmul(paddle.gather(x, rows), down, transpose_y=True)
                total = paddle.index_add(total, rows, 0, paddle.matmul(reduced, up, transpose_y=True))
        return total

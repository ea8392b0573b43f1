"""Reduces the rows of each sequence to fewer rows."""

from collections.abc import Sequence

import paddle

from engine.backends.paddle.attention import chunk_rows
from engine.program.ops import Pool
from engine.program.step import Chunk


def pool(op: Pool, x: paddle.Tensor, chunks: Sequence[Chunk]) -> paddle.Tensor:
    pooled = []
    for chunk, rows in chunk_rows(chunks):
        runs = x[rows].reshape([chunk.logit_rows, -1, op.x.width])
        match op.mode:
            case "first":
                pooled.append(runs[:, 0])
            case "mean":
                pooled.append(runs.mean(axis=1))
            case "max":
                pooled.append(runs.max(axis=1))
            case "concatenate":
                pooled.append(runs.flatten(1))
    return paddle.concat(pooled)

"""Each token's choice of experts, and the tokens' grouping by expert."""

from collections.abc import Callable

import numpy as np
import paddle

from engine.config import MoEConfig
from engine.program.ops import Experts, Matrix


def route(moe: MoEConfig, logits: paddle.Tensor, bias: paddle.Tensor | None) -> paddle.Tensor:
    activation = paddle.nn.functional.softmax if moe.scoring == "softmax" else paddle.nn.functional.sigmoid
    scores = activation(logits)
    merits = scores if bias is None else scores + bias
    if moe.active_groups < moe.groups:
        grouped = merits.reshape([len(merits), moe.groups, -1])
        _, best = grouped.topk(2)[0].sum(axis=2).topk(moe.active_groups)
        penalties = paddle.put_along_axis(paddle.full(grouped.shape[:2], -np.inf), best, 0.0, axis=1, broadcast=False)
        merits = (grouped + penalties.unsqueeze(2)).flatten(1)
    _, chosen = merits.topk(moe.active)
    weights = paddle.take_along_axis(scores, chosen, axis=1, broadcast=False)
    if moe.norm_floor:
        weights = weights / weights.sum(axis=1, keepdim=True).clip(min=moe.norm_floor)
    return paddle.concat([chosen.astype("float32"), weights * moe.scale], axis=1)


def mix_experts(
    op: Experts, x: paddle.Tensor, routes: paddle.Tensor, multiply: Callable[[paddle.Tensor, Matrix], paddle.Tensor]
) -> paddle.Tensor:
    chosen, weights = paddle.split(routes, 2, axis=1)
    chosen, weights, total = (
        chosen.numpy().astype(int).ravel() - op.first_expert,
        weights.flatten(),
        paddle.zeros_like(x),
    )
    for expert in np.unique(chosen[(chosen >= 0) & (chosen < len(op.ups))]):
        choices = np.flatnonzero(chosen == expert)
        tokens = paddle.to_tensor(choices // op.moe.active)
        part = multiply(multiply(paddle.gather(x, tokens), op.ups[expert]), op.downs[expert])
        total = paddle.index_add(
            total, tokens, 0, part * paddle.gather(weights, paddle.to_tensor(choices)).unsqueeze(1)
        )
    return total

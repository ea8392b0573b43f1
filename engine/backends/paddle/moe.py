"""Mixture of experts: selects each token's experts, and runs each expert on its tokens."""

from collections.abc import Callable, Sequence

import numpy as np
import paddle

from engine.config import Activation, MoEConfig
from engine.program.ops import Experts, Matrix, Tensor

MatrixProduct = Callable[[paddle.Tensor, Matrix, Sequence[Tensor], Activation | None], paddle.Tensor]


def select_experts(moe: MoEConfig, logits: paddle.Tensor, bias: paddle.Tensor | None) -> paddle.Tensor:
    """Returns [expert ids | weights] for each token. The bias affects which experts are selected, not their weights."""
    activation = paddle.nn.functional.softmax if moe.scoring == "softmax" else paddle.nn.functional.sigmoid
    scores = activation(logits)
    selection_scores = scores if bias is None else scores + bias
    if moe.active_groups < moe.groups:
        selection_scores = _keep_best_groups(moe, selection_scores)

    _, expert_ids = selection_scores.topk(moe.active)
    weights = paddle.take_along_axis(scores, expert_ids, axis=1, broadcast=False)
    if moe.norm_floor:
        weights = weights / weights.sum(axis=1, keepdim=True).clip(min=moe.norm_floor)
    return paddle.concat([expert_ids.astype("float32"), weights * moe.scale], axis=1)


def _keep_best_groups(moe: MoEConfig, scores: paddle.Tensor) -> paddle.Tensor:
    """Sets the scores outside the best groups to -inf. A group is rated by the sum of its two highest scores."""
    grouped = scores.reshape([len(scores), moe.groups, -1])
    two_highest, _ = grouped.topk(2)
    _, best_groups = two_highest.sum(axis=2).topk(moe.active_groups)
    mask = paddle.put_along_axis(paddle.full(grouped.shape[:2], -np.inf), best_groups, 0.0, axis=1, broadcast=False)
    return (grouped + mask.unsqueeze(2)).flatten(1)


def run_experts(op: Experts, x: paddle.Tensor, routes: paddle.Tensor, multiply: MatrixProduct) -> paddle.Tensor:
    """Returns each token's weighted sum over those of its experts that are on this rank."""
    expert_ids, weights = paddle.split(routes, 2, axis=1)
    # Both are flattened, so that entry i belongs to token i // moe.active.
    local_ids = expert_ids.numpy().astype(int).ravel() - op.first_expert
    weights = weights.flatten()
    on_this_rank = (local_ids >= 0) & (local_ids < len(op.ups))

    total = paddle.zeros_like(x)
    for expert in np.unique(local_ids[on_this_rank]):
        entries = np.flatnonzero(local_ids == expert)
        tokens = paddle.to_tensor(entries // op.moe.active)
        up_biases = op.up_biases[expert] if op.up_biases else ()
        hidden = multiply(paddle.gather(x, tokens), op.ups[expert], up_biases, op.activation)
        output = multiply(hidden, op.downs[expert], op.down_biases[expert : expert + 1], None)
        token_weights = paddle.gather(weights, paddle.to_tensor(entries)).unsqueeze(1)
        total = paddle.index_add(total, tokens, 0, output * token_weights)
    return total

"""Estimates from a program how the cost of a prompt token grows with its position."""

import math

from engine.program import ops

# A multiplication in attention takes this many times as long as one by a weight. With SmolLM2-360M on one Zen 3
# core, it measured 3.1 in wint8 and 1.4 in bfloat16. An estimate that is too high only makes chunks shorter.
_ATTENTION_SLOWDOWN = 3


def cost_doubling_position(program: ops.Program) -> float:
    """Returns the position at which a token's attention takes as long as its products with the weights."""
    weights_per_token = attention_per_position = 0.0
    for op in program.ops:
        if isinstance(op, ops.Attention) and op.spec.window is None:
            attention_per_position += 2 * len(op.kv_map) * op.spec.head_dim
        elif isinstance(op, ops.MLAAttention) and op.spec.window is None:
            attention_per_position += op.heads * (2 * op.spec.kv_lora_rank + op.spec.qk_rope_head_dim)
        elif isinstance(op, ops.Linear | ops.HeadLinear | ops.Experts) and op.out.rows == "tokens":
            num_weights = sum(matrix.size for group in ops.matrix_groups_of(op) for matrix in group)
            active_fraction = op.moe.active / op.moe.experts if isinstance(op, ops.Experts) else 1
            weights_per_token += active_fraction * num_weights
    if not attention_per_position:
        return math.inf
    return weights_per_token / (attention_per_position * _ATTENTION_SLOWDOWN)

"""Estimates from a program what prompt tokens cost, so that the scheduler can keep steps short."""

import math

from engine.program import ops

# A multiplication in attention takes this many times as long as one by a weight. With SmolLM2-360M on one Zen 3
# core, it measured 3.1 in wint8 and 1.4 in bfloat16. An estimate that is too high only makes chunks shorter.
_ATTENTION_SLOWDOWN = 3

# On a CPU, a matrix product is about as efficient with this many tokens as with more. So a larger step gains next to
# no throughput, and only lengthens the pause for the sequences that are decoding.
_EFFICIENT_TOKENS_ON_CPU = 160


def cost_doubling_position(program: ops.Program) -> float:
    """Returns the position at which a token's attention takes as long as its products with the weights."""
    attention_per_position = 0.0
    for op in program.ops:
        if isinstance(op, ops.Attention) and op.spec.window is None:
            attention_per_position += 2 * len(op.kv_map) * op.spec.head_dim
        elif isinstance(op, ops.MLAAttention) and op.spec.window is None:
            attention_per_position += op.heads * (2 * op.spec.kv_lora_rank + op.spec.qk_rope_head_dim)
    if not attention_per_position:
        return math.inf
    _, weights_per_token = _count_weights(program)
    return weights_per_token / (attention_per_position * _ATTENTION_SLOWDOWN)


def efficient_prompt_tokens_on_cpu(program: ops.Program) -> int:
    """Returns how many prompt tokens make good use of one pass over the weights.

    A mixture of experts needs more than a dense model, because each of its weights serves only some of the tokens.
    """
    all_weights, weights_per_token = _count_weights(program)
    return round(_EFFICIENT_TOKENS_ON_CPU * all_weights / weights_per_token)


def _count_weights(program: ops.Program) -> tuple[int, float]:
    """Returns the number of weights that prompt tokens are multiplied by: in all, and for any one token."""
    all_weights = 0
    weights_per_token = 0.0
    for op in program.ops:
        if isinstance(op, ops.Linear | ops.HeadLinear | ops.Experts) and op.out.rows == "tokens":
            num_weights = sum(matrix.size for group in ops.matrix_groups_of(op) for matrix in group)
            active_fraction = op.moe.active / op.moe.experts if isinstance(op, ops.Experts) else 1
            all_weights += num_weights
            weights_per_token += active_fraction * num_weights
    return all_weights, weights_per_token

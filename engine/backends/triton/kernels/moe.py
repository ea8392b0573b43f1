"""MoE routing: selects each token's experts, and groups the tokens by expert for the grouped GEMM in matmul.py.

Layout: `routes` is [tokens, 2 * TOP_K] in float32, with a token's expert ids followed by their weights. An assignment
is one of a token's TOP_K experts, and has the number token * TOP_K + slot. `expert_assignments` is
[local experts, tokens], and `expert_counts` says how much of each of its rows is used.

`select_experts` has the grid (tokens,). It holds the scores as [groups, experts in a group], and takes the maximum
TOP_K times. `group_by_expert` has the grid (local experts,), and each program loops over all assignments. Neither uses
atomics, so the order of an expert's tokens is the same in every run.
"""

import triton
import triton.language as tl

from engine.backends.triton.kernels.dtypes import sigmoid

MIN_SCORE = tl.constexpr(-1e38)  # replaces NaN, so that every real expert ranks above EXCLUDED
EXCLUDED = tl.constexpr(float("-inf"))
NO_INDEX = tl.constexpr(2**30)  # larger than any expert id


@triton.jit
def _argmax_mask(scores, indices, AXIS: tl.constexpr):
    """Returns a mask that is true at the first maximum along AXIS."""
    maxima = tl.where(scores == tl.max(scores, AXIS, keep_dims=True), indices, NO_INDEX)
    return indices == tl.min(maxima, AXIS, keep_dims=True)


@triton.jit
def select_experts(
    routes,
    logits,
    correction_bias,
    min_weight_sum,
    routed_scale,
    NUM_EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    NUM_GROUPS: tl.constexpr,
    TOP_K_GROUPS: tl.constexpr,
    SOFTMAX: tl.constexpr,
):
    """Routes one token as MoEConfig describes. Its expert ids are valid and distinct even if the logits are NaN."""
    GROUP_SIZE: tl.constexpr = NUM_EXPERTS // NUM_GROUPS
    row = tl.program_id(0).to(tl.int64)
    groups = tl.arange(0, triton.next_power_of_2(NUM_GROUPS))[:, None]
    in_group = tl.arange(0, triton.next_power_of_2(GROUP_SIZE))[None, :]
    mask = (groups < NUM_GROUPS) & (in_group < GROUP_SIZE)
    experts = tl.where(mask, groups * GROUP_SIZE + in_group, NO_INDEX)
    x = tl.load(logits + row * NUM_EXPERTS + groups * GROUP_SIZE + in_group, mask, EXCLUDED)
    if SOFTMAX:
        scores = tl.exp(x - tl.max(x))
        scores /= tl.sum(scores)
    else:
        scores = sigmoid(x)

    # The bias affects which experts are selected, but not their weights.
    biased = scores
    if correction_bias is not None:
        biased += tl.load(correction_bias + groups * GROUP_SIZE + in_group, mask, 0)
    biased = tl.where(mask, tl.where(biased > MIN_SCORE, biased, MIN_SCORE), EXCLUDED)
    if TOP_K_GROUPS < NUM_GROUPS:
        # A group's score is the sum of its two best experts. The loop marks the best groups by overwriting that score.
        without_best = tl.where(_argmax_mask(biased, experts, 1), EXCLUDED, biased)
        group_scores = tl.max(biased, 1, keep_dims=True) + tl.max(without_best, 1, keep_dims=True)
        for _ in range(TOP_K_GROUPS):
            group_scores = tl.where(_argmax_mask(group_scores, groups, 0), EXCLUDED, group_scores)
        biased = tl.where(group_scores == EXCLUDED, biased, EXCLUDED)

    slots = tl.arange(0, triton.next_power_of_2(TOP_K))
    topk_ids = tl.zeros_like(slots)
    topk_weights = tl.zeros(slots.shape, tl.float32)
    for slot in range(TOP_K):
        expert = tl.min(tl.where(biased == tl.max(biased), experts, NO_INDEX))
        topk_ids = tl.where(slots == slot, expert, topk_ids)
        topk_weights = tl.where(slots == slot, tl.sum(tl.where(experts == expert, scores, 0.0)), topk_weights)
        biased = tl.where(experts == expert, EXCLUDED, biased)
    if min_weight_sum is not None:
        topk_weights /= tl.maximum(tl.sum(topk_weights), min_weight_sum)
    tl.store(routes + row * 2 * TOP_K + slots, topk_ids.to(tl.float32), slots < TOP_K)
    tl.store(routes + (row * 2 + 1) * TOP_K + slots, topk_weights * routed_scale, slots < TOP_K)


@triton.jit
def group_by_expert(
    expert_assignments,
    expert_counts,
    routes,
    num_real_tokens,
    first_expert,
    num_tokens,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Lists the assignments of one local expert. Padding tokens are skipped, so no weights are read for them."""
    expert = tl.program_id(0)
    num_assignments = tl.load(num_real_tokens) * TOP_K
    count = 0
    for start in range(0, num_assignments, BLOCK):
        assignments = start + tl.arange(0, BLOCK)
        id_ptrs = routes + assignments // TOP_K * TOP_K + assignments  # skips the weights of earlier tokens
        expert_ids = tl.load(id_ptrs, assignments < num_assignments, -1).to(tl.int32)
        matches = (expert_ids == first_expert + expert).to(tl.int32)
        out_ptrs = expert_assignments + expert.to(tl.int64) * num_tokens + count + tl.cumsum(matches, 0) - 1
        tl.store(out_ptrs, assignments, matches != 0)
        count += tl.sum(matches, 0)
    tl.store(expert_counts + expert, count)

"""Each token's choice of experts, and each expert's list of the choices that name it."""

import triton
import triton.language as tl

from engine.backends.triton.kernels.numbers import sigmoid

LOWEST = tl.constexpr(-1e38)
GONE = tl.constexpr(float("-inf"))
BEYOND = tl.constexpr(2**30)


@triton.jit
def _first_best(merits, numbers, AXIS: tl.constexpr):
    """Marks one place along AXIS, or with None in all."""
    best = tl.where(merits == tl.max(merits, AXIS, keep_dims=True), numbers, BEYOND)
    return numbers == tl.min(best, AXIS, keep_dims=True)


@triton.jit
def route(
    out,
    logits,
    bias,
    floor,
    scale,
    EXPERTS: tl.constexpr,
    ACTIVE: tl.constexpr,
    GROUPS: tl.constexpr,
    ACTIVE_GROUPS: tl.constexpr,
    SOFTMAX: tl.constexpr,
):
    """As spec.MoEConfig says. Whatever the logits, NaN too, a token's experts exist and differ."""
    SIZE: tl.constexpr = EXPERTS // GROUPS
    row = tl.program_id(0).to(tl.int64)
    groups = tl.arange(0, triton.next_power_of_2(GROUPS))[:, None]
    places = tl.arange(0, triton.next_power_of_2(SIZE))[None, :]
    real = (groups < GROUPS) & (places < SIZE)
    experts = tl.where(real, groups * SIZE + places, BEYOND)
    x = tl.load(logits + row * EXPERTS + groups * SIZE + places, real, GONE)
    if SOFTMAX:
        scores = tl.exp(x - tl.max(x))
        scores /= tl.sum(scores)
    else:
        scores = sigmoid(x)
    merits = scores
    if bias is not None:
        merits += tl.load(bias + groups * SIZE + places, real, 0)
    merits = tl.where(real, tl.where(merits > LOWEST, merits, LOWEST), GONE)
    if ACTIVE_GROUPS < GROUPS:
        others = tl.where(_first_best(merits, experts, 1), GONE, merits)
        sums = tl.max(merits, 1, keep_dims=True) + tl.max(others, 1, keep_dims=True)
        for _ in range(ACTIVE_GROUPS):
            sums = tl.where(_first_best(sums, groups, 0), GONE, sums)
        merits = tl.where(sums == GONE, merits, GONE)

    slots = tl.arange(0, triton.next_power_of_2(ACTIVE))
    chosen, weights = tl.zeros_like(slots), tl.zeros(slots.shape, tl.float32)
    for slot in range(ACTIVE):
        expert = tl.min(tl.where(merits == tl.max(merits), experts, BEYOND))
        chosen = tl.where(slots == slot, expert, chosen)
        weights = tl.where(slots == slot, tl.sum(tl.where(experts == expert, scores, 0.0)), weights)
        merits = tl.where(experts == expert, GONE, merits)
    if floor is not None:
        weights /= tl.maximum(tl.sum(weights), floor)
    tl.store(out + row * 2 * ACTIVE + slots, chosen.to(tl.float32), slots < ACTIVE)
    tl.store(out + (row * 2 + 1) * ACTIVE + slots, weights * scale, slots < ACTIVE)


@triton.jit
def enlist(members, counts, routes, live_rows, first, rows, ACTIVE: tl.constexpr, BLOCK: tl.constexpr):
    """Choice c is slot c % ACTIVE of row c // ACTIVE. Padding rows choose nobody, so no weights are read for them."""
    expert, choices, count = tl.program_id(0), tl.load(live_rows) * ACTIVE, 0
    for start in range(0, choices, BLOCK):
        choice = start + tl.arange(0, BLOCK)
        named = tl.load(routes + choice // ACTIVE * ACTIVE + choice, choice < choices, -1).to(tl.int32)
        own = (named == first + expert).to(tl.int32)
        tl.store(members + expert.to(tl.int64) * rows + count + tl.cumsum(own, 0) - 1, choice, own != 0)
        count += tl.sum(own, 0)
    tl.store(counts + expert, count)

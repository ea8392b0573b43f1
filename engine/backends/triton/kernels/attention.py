"""Flash attention over pages, for KV heads and for MLA's latent rows. tiles.py says what the items and merges are."""

import triton
import triton.language as tl

from engine.backends.triton import tiles
from engine.backends.triton.kernels.caching import FP8_GROUP
from engine.backends.triton.kernels.numbers import dot, from_fp8, narrow, sigmoid

ITEM, MERGE = tl.constexpr(tiles.ITEM), tl.constexpr(tiles.MERGE)
LOWEST = tl.constexpr(-1e30)  # a running maximum starts here, so that a row that has seen nothing has no NaN
UNSEEN = tl.constexpr(float("-inf"))


@triton.jit
def _load(rows, live, WIDTH: tl.constexpr):
    """[rows, WIDTH], padded with zeros to what a dot takes."""
    BLOCK: tl.constexpr = max(triton.next_power_of_2(WIDTH), 16)
    dims = tl.arange(0, BLOCK)[None, :]
    return tl.load(rows[:, None] + dims, live[:, None] & ((dims < WIDTH) | (WIDTH == BLOCK)), 0)


@triton.jit
def _cached(rows, live, WIDTH: tl.constexpr, DTYPE: tl.constexpr, HAS_FP8: tl.constexpr):
    stored = _load(rows, live, WIDTH)
    if stored.dtype == tl.uint8:
        stored = from_fp8(stored, HAS_FP8)
    return stored.to(DTYPE)


@triton.jit
def _unpack(rows, live, DIM: tl.constexpr, DTYPE: tl.constexpr, HAS_FP8: tl.constexpr):
    """A window row's latent."""
    GROUPS: tl.constexpr = triton.next_power_of_2(DIM // FP8_GROUP)
    groups = tl.arange(0, GROUPS)[None, :]
    at = (rows + DIM).to(tl.pointer_type(tl.float32))[:, None] + groups
    scales = tl.load(at, live[:, None] & (groups < DIM // FP8_GROUP), 0)
    codes = tl.reshape(_load(rows, live, DIM), (rows.shape[0], GROUPS, FP8_GROUP))
    values = (from_fp8(codes, HAS_FP8).to(tl.float32) * scales[:, :, None]).to(DTYPE)
    return tl.reshape(values, (rows.shape[0], GROUPS * FP8_GROUP))


@triton.jit
def attend(
    out,
    partials,
    masses,
    queries,
    turned,
    gates,
    cache,
    items,
    tables,
    first_heads,
    scale,
    window,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    ROPE: tl.constexpr,
    ROW: tl.constexpr,
    GATE_STRIDE: tl.constexpr,
    PACKED: tl.constexpr,
    PAGE: tl.constexpr,
    CACHE_GROUP: tl.constexpr,
    CACHE_GROUPS: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    HEAD_TILES: tl.constexpr,
    PROGRAMS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    HAS_FP8: tl.constexpr,
):
    """A program takes an item's tokens times TILE_HEADS query heads of one KV head, and so reads its rows once for all.

    An item's PROGRAMS are neighbours, since they read the same pages. With `turned`, the RoPE part of MLA's queries, a
    row is both key and value. `scale` includes log2(e).
    """
    item, program = items + tl.program_id(0) // PROGRAMS * ITEM, tl.program_id(0) % PROGRAMS
    count, first_row, position, table = tl.load(item), tl.load(item + 1), tl.load(item + 2), tl.load(item + 3)
    part, parts, first_slot = tl.load(item + 4), tl.load(item + 5), tl.load(item + 6)
    if count == 0:
        return
    kv_head, lanes = program // HEAD_TILES, tl.arange(0, BLOCK_M)
    tokens = lanes // TILE_HEADS
    heads = tl.load(first_heads + kv_head) + program % HEAD_TILES * TILE_HEADS + lanes % TILE_HEADS
    live = (tokens < count) & (heads < tl.load(first_heads + kv_head + 1))
    rows = (first_row + tokens).to(tl.int64)
    q = _load(queries + (rows * HEADS + heads) * DIM, live, DIM)
    if turned is not None:
        q_rope = _load(turned + (rows * HEADS + heads) * ROPE, live, ROPE)
        if q.dtype != q_rope.dtype:
            q = narrow(q.to(tl.float32), q_rope.dtype)
    else:
        cache += kv_head * (2 * DIM)

    low, high = 0, position + count
    if window is not None:
        low = tl.maximum(position - window + 1, 0) // BLOCK_N * BLOCK_N
    blocks = (high - low + BLOCK_N - 1) // BLOCK_N
    peak, mass = tl.full((BLOCK_M,), LOWEST, tl.float32), tl.zeros((BLOCK_M,), tl.float32)
    mixed = tl.zeros(q.shape, tl.float32)
    for block in range(blocks * part // parts, blocks * (part + 1) // parts):
        start = low + block * BLOCK_N
        seen = start + tl.arange(0, BLOCK_N)
        known = seen < high
        if window is not None:  # the pages before the window may have been freed
            known &= seen > position - window
        entries = tables + (table + seen // PAGE) * CACHE_GROUPS + CACHE_GROUP
        slots = tl.load(entries, known, 0).to(tl.int64) * PAGE + seen % PAGE
        stored = cache + slots * ROW
        if PACKED:
            keys = _unpack(stored, known, DIM, q.dtype, HAS_FP8)
            ropes = (stored + (ROW - 2 * ROPE)).to(tl.pointer_type(tl.bfloat16))
        else:
            keys = _cached(stored, known, DIM, q.dtype, HAS_FP8)
            ropes = stored + DIM
        scores = dot(q, tl.trans(keys), tl.zeros((BLOCK_M, BLOCK_N), tl.float32))
        if turned is not None:
            scores = dot(q_rope, tl.trans(_cached(ropes, known, ROPE, q.dtype, HAS_FP8)), scores)
            values = keys
        else:
            values = _cached(stored + DIM, known, DIM, q.dtype, HAS_FP8)

        at_an_edge = start + BLOCK_N > position + 1
        if window is not None:
            at_an_edge |= start < high - window
        if at_an_edge:
            age = (position + tokens)[:, None] - seen[None, :]
            visible = age >= 0
            if window is not None:
                visible &= age < window
            scores = tl.where(visible, scores, UNSEEN)
        higher = tl.maximum(peak, tl.max(scores, 1) * scale)
        weights, fade = tl.exp2(scores * scale - higher[:, None]), tl.exp2(peak - higher)
        peak, mass = higher, mass * fade + tl.sum(weights, 1)
        mixed = dot(weights.to(q.dtype), values, mixed * fade[:, None])

    mass = tl.where(mass > 0, mass, 1.0)
    mixed *= (1 / mass)[:, None]
    dims = tl.arange(0, q.shape[1])[None, :]
    mask = live[:, None] & (dims < DIM)
    if parts > 1:
        own = (first_slot + tokens * parts + part).to(tl.int64) * HEADS + heads
        tl.store(masses + own, peak + tl.log2(mass), live)
        tl.store(partials + own[:, None] * DIM + dims, mixed, mask)
    else:
        if gates is not None:
            mixed *= sigmoid(
                tl.load(gates + (rows * GATE_STRIDE + heads * DIM)[:, None] + dims, mask, 0).to(tl.float32)
            )
        tl.store(out + ((rows * HEADS + heads) * DIM)[:, None] + dims, mixed, mask)


@triton.jit
def merge(
    out,
    partials,
    masses,
    gates,
    merges,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    GATE_STRIDE: tl.constexpr,
    BLOCK_PARTS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Weighs the parts of one head of one row by their masses, which are logarithms to base 2."""
    entry, head = merges + tl.program_id(0) * MERGE, tl.program_id(1)
    parts, row, first_slot = tl.load(entry), tl.load(entry + 1).to(tl.int64), tl.load(entry + 2)
    if parts == 0:
        return
    dims = tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)
    peak, mass, mixed = tl.full((), LOWEST, tl.float32), 0.0, tl.zeros((BLOCK,), tl.float32)
    for start in range(0, parts, BLOCK_PARTS):
        part = start + tl.arange(0, BLOCK_PARTS)
        own = (first_slot + part).to(tl.int64) * HEADS + head
        logs = tl.load(masses + own, part < parts, UNSEEN)
        values = tl.load(partials + own[:, None] * DIM + dims[None, :], (part < parts)[:, None] & (dims < DIM), 0)
        higher = tl.maximum(peak, tl.max(logs, 0))
        weights, fade = tl.exp2(logs - higher), tl.exp2(peak - higher)
        peak, mass = higher, mass * fade + tl.sum(weights, 0)
        mixed = mixed * fade + tl.sum(values * weights[:, None], 0)
    mixed /= mass
    if gates is not None:
        mixed *= sigmoid(tl.load(gates + row * GATE_STRIDE + head * DIM + dims, dims < DIM, 0).to(tl.float32))
    tl.store(out + (row * HEADS + head) * DIM + dims, mixed, dims < DIM)

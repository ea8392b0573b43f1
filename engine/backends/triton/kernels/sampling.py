"""Makes draws as program/step.py defines them, with no sort. sampler.py writes the records that these read."""

import triton
import triton.language as tl

from engine.backends.triton.kernels.rows import resolve
from engine.backends.triton.sample_record import SampleRecord

# The words in a record, and the offset of each field.
RECORD = tl.constexpr(len(SampleRecord._fields))
ROW = tl.constexpr(SampleRecord._fields.index("row"))
TOP_K = tl.constexpr(SampleRecord._fields.index("top_k"))
DRAFT_TOKEN = tl.constexpr(SampleRecord._fields.index("draft_token"))
BIAS_AT = tl.constexpr(SampleRecord._fields.index("bias_at"))
BIAS_COUNT = tl.constexpr(SampleRecord._fields.index("bias_count"))
TOKENS_AT = tl.constexpr(SampleRecord._fields.index("tokens_at"))
PROMPT_LENGTH = tl.constexpr(SampleRecord._fields.index("prompt_length"))
LENGTH = tl.constexpr(SampleRecord._fields.index("length"))
MASK_AT = tl.constexpr(SampleRecord._fields.index("mask_at"))
MASK_WORDS = tl.constexpr(SampleRecord._fields.index("mask_words"))
TEMPERATURE = tl.constexpr(SampleRecord._fields.index("temperature"))
TOP_P = tl.constexpr(SampleRecord._fields.index("top_p"))
MIN_P = tl.constexpr(SampleRecord._fields.index("min_p"))
UNIFORM = tl.constexpr(SampleRecord._fields.index("uniform"))
REPETITION_PENALTY = tl.constexpr(SampleRecord._fields.index("repetition_penalty"))
FREQUENCY_PENALTY = tl.constexpr(SampleRecord._fields.index("frequency_penalty"))
PRESENCE_PENALTY = tl.constexpr(SampleRecord._fields.index("presence_penalty"))

HIGHEST = tl.constexpr(3e38)  # the logit of an allowed token lies within this and its negative
FORBIDDEN = tl.constexpr(float("-inf"))
ONE = tl.constexpr(0x3F800000)  # the bits of 1.0. Positive floats are in the order of their bits.
IN_PROMPT = tl.constexpr(2**30)  # added to a token's count in the output
BEYOND = tl.constexpr(2**31 - 1)


@triton.jit
def _float(word):
    return tl.load(word).to(tl.float32, bitcast=True)


@triton.jit
def _clear(marks, tokens, inside):
    tl.debug_barrier()
    tl.store(marks + tokens, tl.zeros_like(tokens), inside)
    tl.debug_barrier()


@triton.jit
def _collect(marks, tokens, inside):
    """What this program's threads have scattered. Atomics act on L2, so L1 is passed by."""
    tl.debug_barrier()
    return tl.load(marks + tokens, inside, 0, cache_modifier=".cg")


@triton.jit
def adjust(adjusted, marks, peaks, places, logits, records, sampled, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    """Bias, penalties and the mask, on BLOCK tokens of one draw. Also gives the block's highest logit and token."""
    request, block = tl.program_id(0).to(tl.int64), tl.program_id(1)
    record, lanes = records + request * RECORD, tl.arange(0, BLOCK)
    tokens = block * BLOCK + lanes
    inside = tokens < VOCAB
    marks += request * VOCAB
    x = tl.load(logits + tl.load(record + ROW).to(tl.int64) * VOCAB + tokens, inside, 0)

    biases, length = tl.load(record + BIAS_COUNT), tl.load(record + LENGTH)
    if biases > 0:
        _clear(marks, tokens, inside)
        for start in range(0, biases, BLOCK):
            at, listed = records + tl.load(record + BIAS_AT) + start + lanes, start + lanes < biases
            named = tl.load(at, listed, 0)
            tl.store(marks + named, tl.load(at + biases, listed, 0), listed & (named // BLOCK == block))
        x += _collect(marks, tokens, inside).to(tl.float32, bitcast=True)
    if length > 0:
        _clear(marks, tokens, inside)
        for start in range(0, length, BLOCK):
            listed, prompted = start + lanes < length, start + lanes < tl.load(record + PROMPT_LENGTH)
            named = resolve(tl.load(records + tl.load(record + TOKENS_AT) + start + lanes, listed, 0), sampled)
            own = listed & (named // BLOCK == block)
            tl.atomic_or(marks + named, IN_PROMPT, own & prompted, sem="relaxed")
            tl.atomic_add(marks + named, 1, own & ~prompted, sem="relaxed")
        counts, repetition = _collect(marks, tokens, inside), _float(record + REPETITION_PENALTY)
        x = tl.where(counts == 0, x, tl.where(x > 0, x / repetition, x * repetition))
        counts &= IN_PROMPT - 1
        x -= counts * _float(record + FREQUENCY_PENALTY) + tl.minimum(counts, 1) * _float(record + PRESENCE_PENALTY)

    x = tl.minimum(tl.where(x > -HIGHEST, x, -HIGHEST), HIGHEST)
    words = tl.load(record + MASK_WORDS)
    if words >= 0:
        bits = tl.load(records + tl.load(record + MASK_AT) + tokens // 32, tokens // 32 < words, 0)
        x = tl.where((bits >> tokens % 32) & 1 == 1, x, FORBIDDEN)
    x = tl.where(inside, x, FORBIDDEN)
    if _float(record + TEMPERATURE) > 0:
        tl.store(adjusted + request * VOCAB + tokens, x, inside)
    peak = tl.max(x, 0)
    tl.store(peaks + request * tl.num_programs(1) + block, peak)
    tl.store(places + request * tl.num_programs(1) + block, tl.min(tl.where(x == peak, tokens, BEYOND), 0))


@triton.jit
def _weights(adjusted, tokens, peak, temperature, VOCAB: tl.constexpr):
    return tl.exp((tl.load(adjusted + tokens, tokens < VOCAB, FORBIDDEN) - peak) / temperature)


@triton.jit
def _amount(weights, count, floor, BY_MASS: tl.constexpr, BLOCK: tl.constexpr):
    """The number, or the sum, of the weights that reach `floor`."""
    amounts = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, count, BLOCK):
        at = start + tl.arange(0, BLOCK)
        own = tl.load(weights + at, at < count, 0)
        amounts += tl.where(own >= floor, own if BY_MASS else 1.0, 0.0)
    return tl.sum(amounts, 0)


@triton.jit
def _raise_floor(weights, count, floor, wanted, BY_MASS: tl.constexpr, BLOCK: tl.constexpr):
    """The highest floor that leaves the `wanted` amount, by bisection of its bits."""
    low, high = floor.to(tl.int32, bitcast=True), ONE
    while low < high:
        middle = high - (high - low) // 2
        enough = _amount(weights, count, middle.to(tl.float32, bitcast=True), BY_MASS, BLOCK) >= wanted
        low, high = tl.where(enough, middle, low), tl.where(enough, high, middle - 1)
    return low.to(tl.float32, bitcast=True)


@triton.jit
def pick(
    sampled, adjusted, marks, peaks, places, records, VOCAB: tl.constexpr, BLOCKS: tl.constexpr, BLOCK: tl.constexpr
):
    """Tokens that top-k or top-p cannot keep are dropped first, so that the bisections read only a few.

    The rest move to the front: their weights in `adjusted`, and their numbers in `marks`.
    """
    request = tl.program_id(0).to(tl.int64)
    record, blocks = records + request * RECORD, tl.arange(0, triton.next_power_of_2(BLOCKS))
    highs = tl.load(peaks + request * BLOCKS + blocks, blocks < BLOCKS, FORBIDDEN)
    peak, temperature = tl.max(highs, 0), _float(record + TEMPERATURE)
    token = tl.min(tl.load(places + request * BLOCKS + blocks, (blocks < BLOCKS) & (highs == peak), BEYOND), 0)
    if (temperature > 0) & (peak > -HIGHEST):
        adjusted += request * VOCAB
        marks += request * VOCAB
        lanes, top_k, top_p = tl.arange(0, BLOCK), tl.load(record + TOP_K), _float(record + TOP_P)
        floor, total = _float(record + MIN_P), 0.0
        if (top_k > 0) | (top_p < 1):
            sums, tops = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
            for start in range(0, VOCAB, BLOCK):
                own = _weights(adjusted, start + lanes, peak, temperature, VOCAB)
                sums, tops = sums + tl.where(own >= floor, own, 0.0), tl.maximum(tops, own)
            total = tl.sum(sums, 0)
            if top_k > 0:  # k lanes that reach a floor hold at least k tokens that do
                bits = 0
                for shift in range(29, 19, -1):
                    trial = bits | (1 << shift)
                    reach = tl.sum((tops.to(tl.int32, bitcast=True) >= trial).to(tl.int32), 0)
                    bits = tl.where(reach >= top_k, trial, bits)
                floor = tl.maximum(floor, bits.to(tl.float32, bitcast=True))
            else:  # all the tokens below this weigh less than what top-p drops
                floor = tl.maximum(floor, (1 - top_p) * total / (2 * VOCAB))

        count = 0
        for start in range(0, VOCAB, BLOCK):
            own = _weights(adjusted, start + lanes, peak, temperature, VOCAB)
            kept = (own >= floor).to(tl.int32)
            at = count + tl.cumsum(kept, 0) - 1
            count += tl.sum(kept, 0)
            tl.debug_barrier()
            tl.store(adjusted + at, own, kept != 0)
            tl.store(marks + at, start + lanes, kept != 0)
        tl.debug_barrier()

        if top_k > 0:
            floor = _raise_floor(adjusted, count, floor, top_k, False, BLOCK)
            total = _amount(adjusted, count, floor, True, BLOCK)
        if top_p < 1:
            floor = _raise_floor(adjusted, count, floor, top_p * total, True, BLOCK)
        target = _float(record + UNIFORM) * _amount(adjusted, count, floor, True, BLOCK)
        before, found, last = 0.0, BEYOND, 0
        for start in range(0, count, BLOCK):
            own = tl.load(adjusted + start + lanes, start + lanes < count, 0)
            own = tl.where(own >= floor, own, 0.0)
            passed = (own > 0) & (before + tl.cumsum(own, 0) > target)
            found = tl.minimum(found, tl.min(tl.where(passed, start + lanes, BEYOND), 0))
            last = tl.maximum(last, tl.max(tl.where(own > 0, start + lanes, 0), 0))
            before += tl.sum(own, 0)
        token = tl.load(marks + tl.minimum(found, last))
    tl.store(sampled + request, token)


@triton.jit
def verify(verified, sampled, records):
    """A draw stands if each draft before it was drawn. Any other gives -1."""
    request = tl.program_id(0)
    token, earlier = tl.load(sampled + request), request - 1
    draft_token = tl.load(records + earlier * RECORD + DRAFT_TOKEN, earlier >= 0, -1)
    while draft_token >= 0:
        token = tl.where(tl.load(sampled + earlier) == draft_token, token, -1)
        earlier -= 1
        draft_token = tl.load(records + earlier * RECORD + DRAFT_TOKEN, earlier >= 0, -1)
    tl.store(verified + request, token)

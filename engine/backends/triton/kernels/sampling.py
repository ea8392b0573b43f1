"""Samples tokens as program/step.py defines it, without sorting the vocabulary.

Layout: `records` holds a SampleRecord for each request, followed by the lists that the records point to (sampler.py
writes it). `processed` (float32) and `scratch` (int32) are [requests, VOCAB_SIZE]. `block_max` and `block_argmax` are
[requests, blocks of the vocabulary].

| Kernel           | Grid                   | Loops                                                            |
| `process_logits` | (requests, blocks)     | over the logit bias, and over the tokens that penalties count    |
| `sample_token`   | (requests,)            | up to two over the vocabulary, then bisections over what is left |
| `verify_drafts`  | (requests,)            | backwards over the same sequence's earlier requests              |

A token's "weight" is its probability divided by that of the likeliest token, so weights lie between 0 and 1.
"""

import triton
import triton.language as tl

from engine.backends.triton.kernels.embedding import resolve_placeholders
from engine.backends.triton.sample_record import SampleRecord

# The words in a record, and the offset of each field.
RECORD_WORDS = tl.constexpr(len(SampleRecord._fields))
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

MAX_LOGIT = tl.constexpr(3e38)  # the logit of an allowed token is clamped to plus or minus this
FORBIDDEN = tl.constexpr(float("-inf"))
ONE_BITS = tl.constexpr(0x3F800000)  # the bits of 1.0. Positive floats sort in the same order as their bits.
IN_PROMPT = tl.constexpr(2**30)  # a flag that shares a word with the token's count in the output
NO_INDEX = tl.constexpr(2**31 - 1)


@triton.jit
def _load_float(word_ptr):
    return tl.load(word_ptr).to(tl.float32, bitcast=True)


@triton.jit
def _clear_scratch(scratch, tokens, mask):
    tl.debug_barrier()
    tl.store(scratch + tokens, tl.zeros_like(tokens), mask)
    tl.debug_barrier()


@triton.jit
def _read_scratch(scratch, tokens, mask):
    """Reads what this program's threads have scattered. Atomics act on the L2 cache, so the load bypasses L1."""
    tl.debug_barrier()
    return tl.load(scratch + tokens, mask, 0, cache_modifier=".cg")


@triton.jit
def process_logits(
    processed, scratch, block_max, block_argmax, logits, records, sampled, VOCAB_SIZE: tl.constexpr, BLOCK: tl.constexpr
):
    """Applies the logit bias, the penalties and the token mask to one block of a request's logits.

    It also stores the block's highest logit and that logit's token, which is all that greedy sampling needs.
    """
    request = tl.program_id(0).to(tl.int64)
    block = tl.program_id(1)
    record = records + request * RECORD_WORDS
    lanes = tl.arange(0, BLOCK)
    tokens = block * BLOCK + lanes
    in_vocab = tokens < VOCAB_SIZE
    scratch += request * VOCAB_SIZE
    x = tl.load(logits + tl.load(record + ROW).to(tl.int64) * VOCAB_SIZE + tokens, in_vocab, 0)

    bias_count = tl.load(record + BIAS_COUNT)
    length = tl.load(record + LENGTH)
    if bias_count > 0:
        _clear_scratch(scratch, tokens, in_vocab)
        for start in range(0, bias_count, BLOCK):
            bias_ptrs = records + tl.load(record + BIAS_AT) + start + lanes
            in_list = start + lanes < bias_count
            biased_tokens = tl.load(bias_ptrs, in_list, 0)
            bias_bits = tl.load(bias_ptrs + bias_count, in_list, 0)
            tl.store(scratch + biased_tokens, bias_bits, in_list & (biased_tokens // BLOCK == block))
        x += _read_scratch(scratch, tokens, in_vocab).to(tl.float32, bitcast=True)
    if length > 0:
        _clear_scratch(scratch, tokens, in_vocab)
        for start in range(0, length, BLOCK):
            in_list = start + lanes < length
            in_prompt = start + lanes < tl.load(record + PROMPT_LENGTH)
            history = tl.load(records + tl.load(record + TOKENS_AT) + start + lanes, in_list, 0)
            history = resolve_placeholders(history, sampled)
            in_block = in_list & (history // BLOCK == block)
            tl.atomic_or(scratch + history, IN_PROMPT, in_block & in_prompt, sem="relaxed")
            tl.atomic_add(scratch + history, 1, in_block & ~in_prompt, sem="relaxed")
        counts = _read_scratch(scratch, tokens, in_vocab)
        repetition_penalty = _load_float(record + REPETITION_PENALTY)
        x = tl.where(counts == 0, x, tl.where(x > 0, x / repetition_penalty, x * repetition_penalty))
        counts &= IN_PROMPT - 1
        frequency_term = counts * _load_float(record + FREQUENCY_PENALTY)
        x -= frequency_term + tl.minimum(counts, 1) * _load_float(record + PRESENCE_PENALTY)

    x = tl.minimum(tl.where(x > -MAX_LOGIT, x, -MAX_LOGIT), MAX_LOGIT)  # this also replaces NaN
    mask_words = tl.load(record + MASK_WORDS)
    if mask_words >= 0:
        bits = tl.load(records + tl.load(record + MASK_AT) + tokens // 32, tokens // 32 < mask_words, 0)
        x = tl.where((bits >> tokens % 32) & 1 == 1, x, FORBIDDEN)
    x = tl.where(in_vocab, x, FORBIDDEN)
    if _load_float(record + TEMPERATURE) > 0:
        tl.store(processed + request * VOCAB_SIZE + tokens, x, in_vocab)
    max_logit = tl.max(x, 0)
    tl.store(block_max + request * tl.num_programs(1) + block, max_logit)
    argmax_ptr = block_argmax + request * tl.num_programs(1) + block
    tl.store(argmax_ptr, tl.min(tl.where(x == max_logit, tokens, NO_INDEX), 0))


@triton.jit
def _load_weights(processed, tokens, max_logit, temperature, VOCAB_SIZE: tl.constexpr):
    return tl.exp((tl.load(processed + tokens, tokens < VOCAB_SIZE, FORBIDDEN) - max_logit) / temperature)


@triton.jit
def _total_above(weights, count, threshold, SUM_WEIGHTS: tl.constexpr, BLOCK: tl.constexpr):
    """Returns the number of weights that reach `threshold`, or with SUM_WEIGHTS their sum."""
    totals = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, count, BLOCK):
        offsets = start + tl.arange(0, BLOCK)
        values = tl.load(weights + offsets, offsets < count, 0)
        totals += tl.where(values >= threshold, values if SUM_WEIGHTS else 1.0, 0.0)
    return tl.sum(totals, 0)


@triton.jit
def _bisect_threshold(weights, count, lower_bound, target, SUM_WEIGHTS: tl.constexpr, BLOCK: tl.constexpr):
    """Returns the highest threshold at which `_total_above` reaches `target`. It bisects the bits, so it is exact."""
    low = lower_bound.to(tl.int32, bitcast=True)
    high = ONE_BITS
    while low < high:
        middle = high - (high - low) // 2
        enough = _total_above(weights, count, middle.to(tl.float32, bitcast=True), SUM_WEIGHTS, BLOCK) >= target
        low = tl.where(enough, middle, low)
        high = tl.where(enough, high, middle - 1)
    return low.to(tl.float32, bitcast=True)


@triton.jit
def sample_token(
    sampled,
    processed,
    scratch,
    block_max,
    block_argmax,
    records,
    VOCAB_SIZE: tl.constexpr,
    NUM_BLOCKS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Samples one request's token from the output of `process_logits`."""
    request = tl.program_id(0).to(tl.int64)
    record = records + request * RECORD_WORDS
    blocks = tl.arange(0, triton.next_power_of_2(NUM_BLOCKS))
    maxima = tl.load(block_max + request * NUM_BLOCKS + blocks, blocks < NUM_BLOCKS, FORBIDDEN)
    max_logit = tl.max(maxima, 0)
    temperature = _load_float(record + TEMPERATURE)
    argmax_ptrs = block_argmax + request * NUM_BLOCKS + blocks
    token = tl.min(tl.load(argmax_ptrs, (blocks < NUM_BLOCKS) & (maxima == max_logit), NO_INDEX), 0)  # the greedy token
    if (temperature > 0) & (max_logit > -MAX_LOGIT):
        processed += request * VOCAB_SIZE
        scratch += request * VOCAB_SIZE
        lanes = tl.arange(0, BLOCK)
        top_k = tl.load(record + TOP_K)
        top_p = _load_float(record + TOP_P)
        threshold = _load_float(record + MIN_P)

        # 1. Find a cheap lower bound for the top-k or top-p threshold, so that the bisections read only a few tokens.
        total = 0.0
        if (top_k > 0) | (top_p < 1):
            lane_sums = tl.zeros((BLOCK,), tl.float32)
            lane_maxima = tl.zeros((BLOCK,), tl.float32)
            for start in range(0, VOCAB_SIZE, BLOCK):
                weights = _load_weights(processed, start + lanes, max_logit, temperature, VOCAB_SIZE)
                lane_sums += tl.where(weights >= threshold, weights, 0.0)
                lane_maxima = tl.maximum(lane_maxima, weights)
            total = tl.sum(lane_sums, 0)
            if top_k > 0:
                # If the maxima of k lanes reach a bound, so do k tokens. Build the bound's leading bits one by one.
                bits = 0
                for shift in range(29, 19, -1):
                    trial = bits | (1 << shift)
                    num_lanes = tl.sum((lane_maxima.to(tl.int32, bitcast=True) >= trial).to(tl.int32), 0)
                    bits = tl.where(num_lanes >= top_k, trial, bits)
                threshold = tl.maximum(threshold, bits.to(tl.float32, bitcast=True))
            else:
                # All the tokens below this bound together weigh less than what top-p drops.
                threshold = tl.maximum(threshold, (1 - top_p) * total / (2 * VOCAB_SIZE))

        # 2. Move the remaining candidates to the front: their weights in `processed`, and their ids in `scratch`.
        count = 0
        for start in range(0, VOCAB_SIZE, BLOCK):
            weights = _load_weights(processed, start + lanes, max_logit, temperature, VOCAB_SIZE)
            kept = (weights >= threshold).to(tl.int32)
            offsets = count + tl.cumsum(kept, 0) - 1
            count += tl.sum(kept, 0)
            tl.debug_barrier()
            tl.store(processed + offsets, weights, kept != 0)
            tl.store(scratch + offsets, start + lanes, kept != 0)
        tl.debug_barrier()

        # 3. Find the exact thresholds.
        if top_k > 0:
            threshold = _bisect_threshold(processed, count, threshold, top_k, False, BLOCK)
            total = _total_above(processed, count, threshold, True, BLOCK)
        if top_p < 1:
            threshold = _bisect_threshold(processed, count, threshold, top_p * total, True, BLOCK)

        # 4. Look up the random number in the cumulative weights. If rounding leaves it past the end, take the last.
        target = _load_float(record + UNIFORM) * _total_above(processed, count, threshold, True, BLOCK)
        sum_before = 0.0
        first_past_target = NO_INDEX
        last_kept = 0
        for start in range(0, count, BLOCK):
            weights = tl.load(processed + start + lanes, start + lanes < count, 0)
            weights = tl.where(weights >= threshold, weights, 0.0)
            is_past = (weights > 0) & (sum_before + tl.cumsum(weights, 0) > target)
            first_past_target = tl.minimum(first_past_target, tl.min(tl.where(is_past, start + lanes, NO_INDEX), 0))
            last_kept = tl.maximum(last_kept, tl.max(tl.where(weights > 0, start + lanes, 0), 0))
            sum_before += tl.sum(weights, 0)
        token = tl.load(scratch + tl.minimum(first_past_target, last_kept))
    tl.store(sampled + request, token)


@triton.jit
def verify_drafts(verified, sampled, records):
    """Keeps a request's token if all of its sequence's earlier draft tokens were accepted, and otherwise stores -1."""
    request = tl.program_id(0)
    token = tl.load(sampled + request)
    earlier = request - 1
    draft_token = tl.load(records + earlier * RECORD_WORDS + DRAFT_TOKEN, earlier >= 0, -1)
    while draft_token >= 0:
        token = tl.where(tl.load(sampled + earlier) == draft_token, token, -1)
        earlier -= 1
        draft_token = tl.load(records + earlier * RECORD_WORDS + DRAFT_TOKEN, earlier >= 0, -1)
    tl.store(verified + request, token)

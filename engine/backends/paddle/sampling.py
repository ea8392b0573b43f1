"""Samples a token by the steps that SampleRequest lists."""

import numpy as np
import paddle

from engine.program.step import SampleRequest

# Paddle's exp(-inf) is not exactly 0, so a weight below this counts as 0.
_SMALLEST_WEIGHT = 1e-35


def sample_token(logits: paddle.Tensor, request: SampleRequest) -> int:
    logits = _apply_bias_and_penalties(logits, request)
    # The mask can come after the bias and the penalties, because none of them could lift a logit from -inf.
    if request.allowed is not None:
        allowed = np.unpackbits(np.frombuffer(request.allowed, np.uint8), count=len(logits), bitorder="little")
        logits = paddle.where(paddle.to_tensor(allowed > 0), logits, paddle.full_like(logits, -np.inf))
        if float(logits.max()) == -np.inf:
            return int(allowed.argmax())
    if not request.temperature:
        return int(logits.argmax())

    weights = _filtered_weights(logits, request)
    candidates = paddle.nonzero(weights).flatten()
    cumulative = paddle.gather(weights, candidates).cumsum()
    index = int((cumulative <= request.uniform * cumulative[-1]).sum())
    return int(candidates[min(index, len(candidates) - 1)])


def _apply_bias_and_penalties(logits: paddle.Tensor, request: SampleRequest) -> paddle.Tensor:
    params = request.params
    if request.bias.tokens:
        logits = logits + _sum_by_token(logits, request.bias.tokens.tolist(), request.bias.values.tolist())
    if params.repetition_penalty != 1:
        has_occurred = _count_tokens(logits, request.tokens.tolist()) > 0
        penalised = paddle.where(logits > 0, logits / params.repetition_penalty, logits * params.repetition_penalty)
        logits = paddle.where(has_occurred, penalised, logits)
    output_tokens = request.tokens[request.prompt_length :].tolist()
    if output_tokens and (params.frequency_penalty or params.presence_penalty):
        counts = _count_tokens(logits, output_tokens)
        logits = logits - (counts * params.frequency_penalty + counts.clip(max=1) * params.presence_penalty)
    return logits


def _filtered_weights(logits: paddle.Tensor, request: SampleRequest) -> paddle.Tensor:
    """Returns each token's probability relative to the likeliest, or 0 if min-p, top-k or top-p removes the token."""
    params = request.params
    weights = paddle.exp((logits - logits.max()) / request.temperature)
    weights = _zero_below(weights, max(params.min_p, _SMALLEST_WEIGHT))
    if 0 < params.top_k < len(weights):
        largest, _ = weights.topk(params.top_k)
        weights = _zero_below(weights, largest[-1])
    if params.top_p < 1:
        descending = weights.sort(descending=True)
        cumulative = descending.cumsum()
        last_kept = int((cumulative < params.top_p * cumulative[-1]).sum())
        weights = _zero_below(weights, descending[last_kept])
    return weights


def _count_tokens(logits: paddle.Tensor, tokens: list[int]) -> paddle.Tensor:
    return _sum_by_token(logits, tokens, [1.0] * len(tokens))


def _sum_by_token(logits: paddle.Tensor, tokens: list[int], values: list[float]) -> paddle.Tensor:
    """Returns a vector shaped like `logits`, with the sum of the values that are given for each token."""
    zeros = paddle.zeros_like(logits)
    return paddle.scatter(zeros, paddle.to_tensor(tokens), paddle.to_tensor(values), overwrite=False)


def _zero_below(weights: paddle.Tensor, threshold: paddle.Tensor | float) -> paddle.Tensor:
    return paddle.where(weights >= threshold, weights, paddle.zeros_like(weights))

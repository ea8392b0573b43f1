"""Chooses a token, by the steps that program/step.py lists."""

import numpy as np
import paddle

from engine.program.step import SampleRequest


def choose(logits: paddle.Tensor, request: SampleRequest) -> int:
    params = request.params
    logits = _adjust(logits, request)
    if request.allowed is not None:  # a forbidden token stays at -inf through all of _adjust, so the order is no matter
        allowed = np.unpackbits(np.frombuffer(request.allowed, np.uint8), count=len(logits), bitorder="little")
        logits = paddle.where(paddle.to_tensor(allowed > 0), logits, paddle.full_like(logits, -np.inf))
        if float(logits.max()) == -np.inf:
            return int(allowed.argmax())
    if not request.temperature:
        return int(logits.argmax())
    weights = paddle.exp((logits - logits.max()) / request.temperature)
    weights = _keep(weights, max(params.min_p, 1e-35))  # Paddle's exp(-inf) is not quite 0
    if 0 < params.top_k < len(weights):
        weights = _keep(weights, weights.topk(params.top_k)[0][-1])
    if params.top_p < 1:
        ordered = weights.sort(descending=True)
        mass = ordered.cumsum()
        weights = _keep(weights, ordered[int((mass < params.top_p * mass[-1]).sum())])
    candidates = paddle.nonzero(weights).flatten()
    mass = paddle.gather(weights, candidates).cumsum()
    return int(candidates[min(int((mass <= request.uniform * mass[-1]).sum()), len(candidates) - 1)])


def _adjust(logits: paddle.Tensor, request: SampleRequest) -> paddle.Tensor:
    params = request.params
    if request.bias.tokens:
        logits = logits + _spread(logits, request.bias.tokens.tolist(), request.bias.values.tolist())
    if params.repetition_penalty != 1:
        penalised = paddle.where(logits > 0, logits / params.repetition_penalty, logits * params.repetition_penalty)
        logits = paddle.where(
            _spread(logits, request.tokens.tolist(), [1.0] * len(request.tokens)) > 0, penalised, logits
        )
    if (output := request.tokens[request.prompt_length :].tolist()) and (
        params.frequency_penalty or params.presence_penalty
    ):
        counts = _spread(logits, output, [1.0] * len(output))
        logits = logits - (counts * params.frequency_penalty + counts.clip(max=1) * params.presence_penalty)
    return logits


def _spread(like: paddle.Tensor, tokens: list[int], values: list[float]) -> paddle.Tensor:
    """For each token of the vocabulary, the sum of its values."""
    return paddle.scatter(paddle.zeros_like(like), paddle.to_tensor(tokens), paddle.to_tensor(values), overwrite=False)


def _keep(weights: paddle.Tensor, floor: paddle.Tensor | float) -> paddle.Tensor:
    return paddle.where(weights >= floor, weights, paddle.zeros_like(weights))

"""Tests each backend's sampler against a float64 definition of every sampling parameter."""

from array import array
from collections import Counter

import numpy as np
import pytest

from engine import LLM, EngineError, SamplingParams
from engine.config import FULL_ATTENTION
from engine.program.ops import MAIN_PROGRAM
from engine.program.step import Batch, Chunk, LogitBias, SampleRequest
from tests.engine.api_helpers import complete, greedy, ids
from tests.engine.checkpoints import PROMPT, VOCAB

SETTINGS = [
    {},
    {"temperature": 0.4},
    {"temperature": 3},
    {"top_k": 1},
    {"top_k": 5},
    {"top_k": 10**12, "top_p": 0.6},
    {"top_p": 1e-60},
    {"min_p": 0.3},
    {"min_p": 1},
    {"temperature": 1.5, "min_p": 0.05, "top_k": 12, "top_p": 0.7},
    {"top_k": 3, "logit_bias": {VOCAB - 1: 6.5, 0: 6}},
    {"top_k": 4, "repetition_penalty": 0.3},
    {"temperature": 1e-60},
]


@pytest.fixture
def sampler(checkpoint, backend):
    with LLM(checkpoint(), backend=backend, dtype="float32", max_num_seqs=512) as llm:
        yield llm


def reference_logits(logits, params, prompt, output):
    logits = logits.astype(np.float64)
    for token, bias in params.logit_bias.items():
        logits[token] += bias
    for token in {*prompt, *output}:
        logits[token] *= params.repetition_penalty ** (-1 if logits[token] > 0 else 1)
    for token, count in Counter(output).items():
        logits[token] -= count * params.frequency_penalty + params.presence_penalty
    return logits


def reference_distribution(logits, params):
    weights = np.exp((logits - logits.max()) / params.temperature)
    kept = [token for token in np.argsort(-weights) if weights[token] >= params.min_p][: params.top_k or None]
    probabilities, found = weights[kept] / weights[kept].sum(), np.zeros(len(logits))
    kept = [
        token
        for token, before in zip(kept, np.cumsum(probabilities) - probabilities, strict=True)
        if before < params.top_p
    ]
    found[kept] = weights[kept]
    return found / found.sum()


def last_logits(llm):
    return llm._engine.backend.logits(0).copy()


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_evenly_spread_samples_follow_the_distribution(sampler, settings, monkeypatch):
    count = 200
    monkeypatch.setattr(
        "engine.frontend.output_processor._uniform", lambda seed, index, position: (index + 0.5) / count
    )
    params, prompt = SamplingParams(n=count, max_tokens=1, **settings), PROMPT[:2]
    (output,) = sampler.generate(ids(prompt), params)
    expected = reference_distribution(reference_logits(last_logits(sampler), params, prompt, []), params)
    found = np.bincount([completion.token_ids[0] for completion in output.outputs], minlength=VOCAB) / count
    assert not found[expected == 0].any()
    assert np.abs(np.cumsum(found) - np.cumsum(expected)).max() < 0.51 / count


@pytest.mark.parametrize("uniform", [0.0, 1 - 2**-53])
def test_the_extreme_samples_stay_within_the_kept_tokens(sampler, uniform, monkeypatch):
    monkeypatch.setattr("engine.frontend.output_processor._uniform", lambda *_: uniform)
    (token,) = complete(sampler, [5], SamplingParams(top_k=3, max_tokens=1)).token_ids
    assert token == sorted(np.argsort(last_logits(sampler))[-3:])[-1 if uniform else 0]


@pytest.mark.parametrize(
    "settings",
    [
        {"repetition_penalty": 1.8},
        {"repetition_penalty": 0.5, "frequency_penalty": 0.7},
        {"presence_penalty": -2},
        {"presence_penalty": 2},
        {"frequency_penalty": 0.9, "presence_penalty": -1, "logit_bias": {17: 8}},
    ],
    ids=str,
)
def test_penalties_count_the_right_tokens(sampler, settings):
    params, output = greedy(25, **settings), []
    for piece in sampler.stream(ids(PROMPT), params):
        assert piece.token_ids == [reference_logits(last_logits(sampler), params, PROMPT, output).argmax()]
        output += piece.token_ids
    assert output != complete(sampler, PROMPT, greedy(25)).token_ids


def sample_with_mask(llm, allowed, params, uniforms, words=-(-VOCAB // 32)):
    mask, tokens = np.zeros(words, np.uint32), array("i", [5])
    for token in allowed:
        mask[token // 32] |= 1 << token % 32
    bias = LogitBias(array("i", params.logit_bias), array("f", params.logit_bias.values()))
    sample_requests = [SampleRequest(0, params, tokens, 1, bias, uniform, mask.tobytes()) for uniform in uniforms]
    return llm._engine.backend.execute(
        MAIN_PROGRAM, Batch([Chunk(tokens, {FULL_ATTENTION: array("i", [0])}, 0, 1, 1)], sample_requests)
    )


@pytest.mark.parametrize("settings", [{}, {"top_k": 3}, {"top_p": 0.5}, {"logit_bias": {1: 100, 31: 2}}], ids=str)
def test_a_mask_of_allowed_tokens_applies_before_all_else(sampler, settings):
    allowed, count, params = [0, 7, 8, 31, 32, 63, 140, VOCAB - 1], 100, SamplingParams(**settings)
    tokens = sample_with_mask(sampler, allowed, params, (np.arange(count) + 0.5) / count)
    logits = np.where(np.isin(range(VOCAB), allowed), reference_logits(last_logits(sampler), params, [], []), -np.inf)
    assert set(tokens) <= set(allowed)
    found = np.bincount(tokens, minlength=VOCAB) / count
    assert np.abs(np.cumsum(found) - np.cumsum(reference_distribution(logits, params))).max() < 0.51 / count
    assert sample_with_mask(sampler, allowed, greedy(**settings), [0]) == [logits.argmax()]


def test_a_short_mask_forbids_the_rest_and_a_mask_outranks_the_bias(sampler):
    assert sample_with_mask(sampler, [30], SamplingParams(), [0, 0.999], words=1) == [30, 30]
    params = SamplingParams()
    params.logit_bias = {40: -np.inf, 77: -np.inf}  # as min_tokens does to end tokens
    assert sample_with_mask(sampler, [40, 77], params, [0.9]) == [40]


def test_seeded_samples_are_uniform(llm):
    count = 4000
    (output,) = llm.generate(ids([5]), SamplingParams(n=count, seed=3, max_tokens=1, logprobs=-1))
    expected = np.exp(np.asarray(output.outputs[0].logprobs[0]))
    found = np.bincount([completion.token_ids[0] for completion in output.outputs], minlength=VOCAB) / count
    assert np.abs(np.cumsum(found) - np.cumsum(expected)).max() < 1.95 / count**0.5  # Kolmogorov-Smirnov at 0.1 %


def test_a_seed_fixes_a_request_and_each_of_its_completions_differs(llm):
    def texts(seed):
        (output,) = llm.generate("ab", SamplingParams(n=3, seed=seed, ignore_eos=True))
        assert [completion.index for completion in output.outputs] == [0, 1, 2]
        return [tuple(completion.token_ids) for completion in output.outputs]

    assert texts(1) == texts(1)
    assert len({*texts(1), *texts(2), *texts(-1), *texts(None), *texts(None)}) == 15


def test_the_engines_seed_fixes_requests_that_have_none(checkpoint):
    def tokens(seed):
        with LLM(checkpoint(), seed=seed) as llm:
            return [complete(llm, [5], SamplingParams(ignore_eos=True)).token_ids for _ in range(2)]

    first, second = tokens(1)
    assert first != second and tokens(1) == [first, second] != tokens(2)


def test_logprobs_are_the_models_own_and_ranked(llm):
    whole = complete(llm, PROMPT, greedy(1, logprobs=-1)).logprobs[0]
    order = sorted(whole, key=lambda token: -whole[token].logprob)
    assert len(whole) == VOCAB and VOCAB not in whole and -1 not in whole
    assert sum(np.exp(entry.logprob) for entry in whole.values()) == pytest.approx(1)
    assert [whole[token].rank for token in order] == list(range(1, VOCAB + 1))
    forced = SamplingParams(temperature=0.5, logit_bias={order[9]: 100}, max_tokens=1, logprobs=3)
    assert list(complete(llm, PROMPT, forced).logprobs[0].items()) == [(t, whole[t]) for t in [order[9], *order[:3]]]
    assert len(complete(llm, PROMPT, greedy(1, logprobs=10**6)).logprobs[0]) == VOCAB


def test_prompt_logprobs_cover_a_cached_prompt_too(llm):
    first, again = (llm.generate(ids(PROMPT), greedy(1, n=2, prompt_logprobs=0))[0].prompt_logprobs for _ in range(2))
    assert first == again and first[0] is None
    assert [list(row) for row in first[1:]] == [[token] for token in PROMPT[1:]]


@pytest.mark.parametrize(
    "settings",
    [
        *({"temperature": value} for value in (-1, float("nan"), float("inf"), "1", None)),
        *({"n": 0}, {"n": 10**6}, {"top_p": 0}, {"top_p": 1.1}, {"top_k": -2}, {"top_k": 1.5}, {"min_p": 2}),
        *({"max_tokens": 0}, {"max_tokens": True}, {"min_tokens": 17}, {"seed": 1.5}, {"ignore_eos": "no"}),
        *({"stop": ""}, {"stop": [1]}, {"stop": 5}, {"stop_token_ids": [-1]}, {"stop_token_ids": 3}),
        *({"presence_penalty": 3}, {"frequency_penalty": -3}, {"repetition_penalty": 0}),
        *({"logit_bias": [1]}, {"logit_bias": {1: 101}}, {"logit_bias": {"a": 1}}),
        *({"logprobs": -2}, {"prompt_logprobs": "all"}),
    ],
    ids=str,
)
def test_a_bad_parameter_is_refused_by_name(settings):
    with pytest.raises(EngineError, match=next(iter(settings)).replace("_", ".").removesuffix("s")):
        SamplingParams(**settings)

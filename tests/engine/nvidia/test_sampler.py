"""Sampling and the check of drafts, against the definition of every parameter in float64."""

from array import array

import numpy as np
import pytest

from engine import SamplingParams
from engine.program.ops import MAIN_PROGRAM
from engine.program.step import LogitBias, SampleRequest
from tests.engine.backends.test_sampling import SETTINGS, reference_distribution, reference_logits
from tests.engine.nvidia.op_runner import TINY, OpRunner
from tests.regression.checkpoints import VOCAB

PENALTIES = {"repetition_penalty": 1.8, "frequency_penalty": 0.4, "presence_penalty": -0.7, "top_p": 0.9}


@pytest.fixture
def runner(load, monkeypatch):
    """Three blocks of the vocabulary, of which the last is ragged."""
    monkeypatch.setattr("engine.backends.triton.sampler._VOCAB_BLOCK", 128)
    return with_logits(OpRunner(load(TINY.but(vocab_size=VOCAB), max_num_seqs=16)))


def with_logits(runner):
    runner.rows, (value,) = 4, runner.plan.logits.values()
    runner.logits = runner.feed(value, 2 * runner.rng.standard_normal((4, value.width)))
    return runner


def sample_request(row=0, uniform=0.0, tokens=(5,), prompt=1, allowed=None, draft_token=-1, **settings):
    params = SamplingParams(**settings)
    bias = LogitBias(array("i", params.logit_bias), array("f", params.logit_bias.values()))
    mask = (
        None if allowed is None else np.packbits(np.isin(range(max(allowed) + 1), allowed), bitorder="little").tobytes()
    )
    return SampleRequest(row, params, array("i", tokens), prompt, bias, uniform, mask, draft_token)


def assert_follows(runner, settings, tokens=(5,), prompt=1, allowed=None):
    """The kept tokens at both ends, and the least likely one, are each drawn from within their own stretch."""
    logits = reference_logits(runner.logits[1], SamplingParams(**settings), tokens[:prompt], tokens[prompt:])
    if allowed:
        logits = np.where(np.isin(range(len(logits)), allowed), logits, -np.inf)
    shares = reference_distribution(logits, SamplingParams(**settings))
    kept, least = np.flatnonzero(shares), np.where(shares > 1e-4, shares, 2).argmin()
    aims = {1 - 2**-53: kept[-1], 0.0: kept[0], shares.cumsum()[least] - shares[least] / 2: least}
    assert runner.backend.sample(
        [sample_request(1, uniform, tokens, prompt, allowed, **settings) for uniform in aims]
    ) == [*aims.values()]


QUICK = {1, 6, 9, 10}


@pytest.mark.parametrize(
    "indices", [QUICK, pytest.param({*range(len(SETTINGS))} - QUICK, marks=pytest.mark.full)], ids=len
)
def test_a_sample_follows_the_distribution(runner, indices):
    for index in indices:
        assert_follows(runner, SETTINGS[index])


def test_penalties_and_a_mask(runner):
    likeliest = np.argsort(-runner.logits[1])[:6].tolist()
    tokens = [*likeliest[:3], *range(140), *likeliest[2:5], likeliest[4]]
    assert_follows(runner, PENALTIES, tokens, prompt=143)
    assert_follows(runner, {"top_k": 4, "logit_bias": {1: 100, 31: 2}}, allowed=[0, 7, 31, 32, 63, 140, 200])


def test_ties_a_mask_that_the_bias_empties_and_logits_that_are_not_numbers(runner):
    logits = np.zeros((4, VOCAB))
    logits[0, [200, 130, 131]], logits[1], logits[2, 9] = 1, np.nan, np.inf
    runner.feed(runner.plan.logits[MAIN_PROGRAM], logits)
    forbidding = sample_request(allowed=[140, 177], uniform=0.9)._replace(
        bias=LogitBias(array("i", [140, 177]), array("f", [-np.inf] * 2))
    )
    sample_requests = (
        sample_request(temperature=0),
        sample_request(top_k=1, uniform=0.99),
        forbidding,
        sample_request(1, 0.5),
        sample_request(2, 0.5),
    )
    assert runner.backend.sample(sample_requests) == [130, 200, 140, 0, 9]


def test_a_penalty_counts_a_token_that_is_still_on_the_device(runner):
    first, second = np.argsort(-runner.logits[0])[:2]
    assert runner.backend.sample([sample_request(1, temperature=0), sample_request(temperature=0)])[1] == first
    assert runner.backend.sample([sample_request(tokens=[5, ~1], temperature=0, repetition_penalty=100)]) == [second]


def test_samples_after_a_wrong_draft_do_not_stand(runner):
    a, b, c, d = runner.logits.argmax(axis=1).tolist()
    guesses = [(0, a), (1, b + 1), (2, c), (3, -1), (2, c), (3, -1)]
    assert runner.backend.sample(
        [sample_request(row, temperature=0, draft_token=draft_token) for row, draft_token in guesses]
    ) == [a, b, -1, -1, c, d]


@pytest.mark.full
@pytest.mark.parametrize(
    "settings", [{"top_p": 0.95}, {"top_k": 50, "top_p": 0.8}, {"top_k": 5000}, {"min_p": 0.01}], ids=str
)
def test_a_large_vocabulary(load, settings):
    assert_follows(with_logits(OpRunner(load(TINY.but(vocab_size=9001, hidden_size=4)))), settings)

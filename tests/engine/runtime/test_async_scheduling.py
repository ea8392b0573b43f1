"""The step loop that runs ahead gives what the plain one gives, to the bit. The cpu backend stands in for a GPU."""

import random
from array import array

import pytest

from engine import LLM, SamplingParams, StructuredOutputsParams
from engine.backends.cpu.backend import CpuBackend
from engine.program.step import Batch
from engine.runtime.async_scheduling import AsyncSchedulingEngineCore
from tests.engine.api_helpers import all_pages_are_free, complete, greedy, ids
from tests.engine.checkpoints import PROMPT, VOCAB

OPTIONS = {"backend": "cpu", "threads": 1, "block_size": 4, "max_num_seqs": 4, "max_num_batched_tokens": 16}


class FakeAsyncBackend(CpuBackend):
    """It keeps AsyncBackend's terms, and no more: `sample` is gone, and a step's logits end when the next begins."""

    supports_async, sample = True, None

    def __init__(self, setup):
        super().__init__(setup)
        self.results, self.ahead, self._sampled = [], 0, []

    def execute(self, program, batch):
        chunks, sample_requests, hidden_state_rows, _ = batch

        def known(own):
            return own._replace(
                tokens=array("i", [self._sampled[~token] if token < 0 else token for token in own.tokens])
            )

        self.ahead += any(min(chunk.tokens) < 0 for chunk in chunks)
        resolved = Batch([*map(known, chunks)], [*map(known, sample_requests)], hidden_state_rows)
        self._sampled, tokens, stands = super().execute(program, resolved), [], True
        for request, token in zip(sample_requests, self._sampled, strict=True):
            tokens.append(token if stands else -1)
            stands = request.draft_token < 0 or (stands and token == request.draft_token)
        return tokens

    def begin(self, program, batch):
        self.results.append(self.execute(program, batch))
        return len(self.results) - 1

    def finish(self, ticket):
        assert ticket >= len(self.results) - 2
        return self.results[ticket]


@pytest.fixture
def pair(checkpoint, monkeypatch):
    def loaded(**options):
        plain = LLM(checkpoint(), **OPTIONS)
        monkeypatch.setattr("engine.backends.cpu.backend.CpuBackend", FakeAsyncBackend)
        queued = LLM(checkpoint(), **OPTIONS | options)
        assert isinstance(queued._engine, AsyncSchedulingEngineCore) and not isinstance(
            plain._engine, AsyncSchedulingEngineCore
        )
        return plain, queued

    return loaded


def request(noise):
    rare = [
        {"logprobs": 2},
        {"prompt_logprobs": 1},
        {"structured_outputs": StructuredOutputsParams(regex="(ab|c){3,9}")},
    ]
    usual = [{}, {"n": 2}, {"repetition_penalty": 1.5}, {"frequency_penalty": -2}, {"min_tokens": 1, "top_k": 2}]
    settings = {
        "temperature": noise.choice([0, 0.3, 1]),
        "seed": noise.randrange(99),
        "max_tokens": noise.randint(1, 20),
    }
    stops = noise.sample(range(VOCAB), noise.choice([0, 30]))
    params = SamplingParams(stop_token_ids=stops, **settings, **noise.choice(rare + 4 * usual))
    return ids(PROMPT[: noise.randint(1, 20)] * noise.randint(1, 2)), params


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_gpu_blocks_override": 16},
        {"speculative_config": {"method": "ngram", "prompt_lookup_min": 1, "adaptive": False}},
    ],
    ids=["roomy", "preempting", "drafting"],
)
def test_requests_that_come_stop_and_are_aborted_at_any_step(pair, options):
    (plain, queued), noise = pair(**options), random.Random(0)
    engine, requests, started, aborted = queued._engine, [request(noise) for _ in range(120)], [], set()
    while len(started) < len(requests) or engine.active_completions:
        if len(started) < len(requests) and noise.random() < 0.3:
            started.append(engine.add(engine.input_processor.prompt(*requests[len(started)])))
        if engine.active_completions and noise.random() < 0.03:
            aborted.add(victim := noise.choice([*engine.active_completions.values()]))
            engine.remove(victim)
        engine.step()
    for group, expected in zip(started, plain.generate(*zip(*requests, strict=True)), strict=True):
        for completion, output in zip(group, expected.outputs, strict=True):
            assert completion in aborted or completion.take_output() == output
        assert group[0] in aborted or group[0].prompt_logprobs == (expected.prompt_logprobs or [None])
    assert all_pages_are_free(queued) and bool(engine.scheduler.preemptions) == ("num_gpu_blocks_override" in options)
    assert engine.speculator.stats.accepted > 20 if engine.speculator else engine.backend.ahead > engine.steps / 3


def test_drafts_are_checked_against_a_grammar_in_the_same_step(pair, checkpoint):
    drafts = {"method": "draft_model", "model": checkpoint(), "adaptive": False}
    plain, queued = pair(speculative_config=drafts)
    for pattern in "[^ab]{12}", "[a-z]{3}[^a-z]{6}", "(ab|c){3,9}":
        params = greedy(16, ignore_eos=False, structured_outputs=StructuredOutputsParams(regex=pattern))
        assert complete(queued, PROMPT, params) == complete(plain, PROMPT, params)
    acceptance = queued._engine.speculator.stats
    assert 0 < acceptance.accepted < acceptance.drafted


@pytest.mark.parametrize("where", ["begin", "finish", "append"])
def test_ctrl_c_at_any_point_loses_no_token(pair, where):
    plain, queued = pair()
    engine, params = queued._engine, SamplingParams(n=3, seed=1, max_tokens=9, ignore_eos=True)
    completions = engine.add(engine.input_processor.prompt(ids(PROMPT[:3]), params))
    owner, calls = completions[1] if where == "append" else engine.backend, []
    usual = getattr(owner, where)

    def interrupted(*arguments):
        calls.append(arguments)
        if len(calls) == 4:
            raise KeyboardInterrupt
        return usual(*arguments)

    setattr(owner, where, interrupted)
    with pytest.raises(KeyboardInterrupt):
        while engine.active_completions:
            engine.step()
    while engine.active_completions:
        engine.step()
    assert [own.take_output() for own in completions] == plain.generate(ids(PROMPT[:3]), params)[0].outputs

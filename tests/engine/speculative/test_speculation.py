"""Speculation changes nothing but the number of steps, and its drafts are the ones that its method defines."""

import json
import random
from array import array
from collections import Counter
from dataclasses import astuple

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine import LLM, EngineError, SamplingParams, StructuredOutputsParams
from engine.speculative.draft_length import DraftLengthController, DraftOutcome
from engine.speculative.ngram import continuation
from tests.engine.api_helpers import (
    all_pages_are_free,
    complete,
    edit_json,
    greedy,
    ids,
    oracle,
    run_engine,
    watch_drafts,
)
from tests.engine.checkpoints import CASES, MTP_CASES, PROMPT, REAL_MODEL
from tests.engine.server.running import serve
from tests.engine.vocabularies import write_tokenizer
from tests.regression.checkpoints import DEEPSEEK, write_drafting
from tests.regression.specs import seeded

METHODS = "mtp", "ngram", "draft_model"
PROMPTS = [ids(tokens) for tokens in (PROMPT, PROMPT[:33] + PROMPT[::-1], PROMPT[:16], [5], PROMPT)]
MANY = {"max_tokens": 50, "ignore_eos": True}
REQUESTS = [
    greedy(70, logprobs=-1),
    greedy(50, prompt_logprobs=2, presence_penalty=0.3, frequency_penalty=0.2, n=2),
    SamplingParams(seed=1, temperature=0.3, top_p=0.9, repetition_penalty=1.1, logprobs=3, **MANY),
    SamplingParams(temperature=0, min_tokens=9, max_tokens=40, logit_bias={2: 100}),
    SamplingParams(seed=2, temperature=0.2, top_k=5, **MANY),
]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """A target with an MTP layer, and a smaller model that agrees with it as often."""
    target, draft = (tmp_path_factory.mktemp(name) for name in ("target", "draft"))
    write_drafting(draft, CASES["llama"].but(num_hidden_layers=1))
    return write_tokenizer(write_drafting(target, DEEPSEEK)), write_tokenizer(draft)


@pytest.fixture
def load(models):
    def loaded(method=None, drafts=3, adaptive=False, **options):
        own = {"draft_model": {"model": models[1]}, "ngram": {"prompt_lookup_min": 1}}.get(method, {})
        config = {"method": method, "num_speculative_tokens": drafts, "adaptive": adaptive} | own
        return LLM(models[0], speculative_config=config if method else None, **{"threads": 1} | options)

    return loaded


def results(llm, prompts=PROMPTS, params=REQUESTS):
    def exactly(rows):
        return [row if isinstance(row, dict | None) else np.asarray(row).tobytes() for row in rows or ()]

    return [
        (exactly(output.prompt_logprobs), made.token_ids, made.text, exactly(made.logprobs), made.finish_reason)
        for output in llm.generate(prompts, params)
        for made in output.outputs
    ]


@pytest.mark.parametrize("name", MTP_CASES)
def test_mtp_drafts_what_transformers_drafts(tmp_path, backend, name):
    config = {"method": "mtp", "num_speculative_tokens": 3, "adaptive": False}
    options = {"dtype": "float32", "skip_tokenizer_init": True, "max_num_batched_tokens": 20}
    with LLM(MTP_CASES[name].write(tmp_path), backend=backend, speculative_config=config, **options) as llm:
        rounds = watch_drafts(llm._engine)
        assert complete(llm, PROMPT, greedy(16)).token_ids[:12] == oracle("families")[name]["greedy"]
    found = {known - len(PROMPT) - 1: drafts for known, drafts, _ in rounds if known <= len(PROMPT) + 12}
    assert len(found) >= 10 and found == {index: oracle("mtp")[name][index] for index in found}


@pytest.mark.parametrize("weights", [{}, {"quantization": "wint4", "kv_cache_dtype": "fp8"}], ids=["plain", "wint4"])
@pytest.mark.parametrize("method", METHODS)
def test_results_are_the_same_to_the_bit(load, method, weights):
    with load(**weights) as llm:
        expected = results(llm)
    with load(method, block_size=4, **weights) as llm:
        rounds = watch_drafts(llm._engine)
        assert results(llm) == expected
        assert results(llm) == expected, "from the prefix cache"
        outcomes = Counter(accepted for _, drafts, accepted in rounds if len(drafts) == 3)
        assert outcomes[0] and outcomes[1] + outcomes[2] and outcomes[3], "none, some and all must be accepted"
        acceptance = llm._engine.speculator.stats
        assert (acceptance.rounds, acceptance.accepted) == (len(rounds), sum(accepted for *_, accepted in rounds))
    with load(method, 2, max_num_batched_tokens=11, num_gpu_blocks_override=10, threads=2, **weights) as llm:
        assert results(llm) == expected, "chunked and preempted"
        assert llm._engine.scheduler.preemptions and all_pages_are_free(llm)
    with load(method, 7, adaptive=True, **weights) as llm:
        assert results(llm) == expected, "with a changing number of drafts"


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("options", [{"tensor_parallel_size": 2}, {"backend": "paddle"}], ids=str)
def test_ranks_and_paddle_give_the_same_tokens_and_accept_the_same_drafts(load, method, options):
    def run(**options):
        with load(method, dtype="float32", block_size=4, max_num_batched_tokens=32, **options) as llm:
            outputs = llm.generate(PROMPTS[1:3], [greedy(40), SamplingParams(seed=1, temperature=0.3, max_tokens=12)])
            return [output.outputs[0].token_ids for output in outputs], llm._engine.speculator.stats

    found, acceptance = run(**options)
    assert acceptance.accepted and (found, acceptance) == run()


@pytest.mark.parametrize("method", ["mtp", "draft_model"])
def test_drafts_are_the_same_after_a_prefix_hit_whose_next_token_differs(tmp_path, checkpoint, method):
    """Random weights, whose drafts turn on every slot. The first prompt leaves pages that the second could misuse."""
    config = {"method": method, "adaptive": False} | ({"model": checkpoint("qwen2")} if method != "mtp" else {})
    folder, page = MTP_CASES["glm"].write(tmp_path), PROMPT[:2]

    def drafts(*earlier):
        with LLM(folder, speculative_config=config, block_size=2, skip_tokenizer_init=True) as llm:
            for prompt in earlier:
                complete(llm, prompt, greedy(1))
            rounds = watch_drafts(llm._engine)
            (output,) = llm.generate(ids([*page, 9]), greedy(30))
            return [own for own in rounds if own[0] > 3], output.num_cached_tokens

    fresh, _ = drafts()
    assert drafts([*page, 8]) == (fresh, 0 if method == "mtp" else 2)
    assert drafts([*page, 9, 1]) == (fresh, 2)


def test_a_draft_model_that_fell_behind_catches_up_in_steps_that_fit(load):
    def drafts(pause, **options):
        with load("draft_model", 1, block_size=64, **options) as llm:
            rounds, speculator = watch_drafts(llm._engine), llm._engine.speculator
            speculator.num_drafts = 0
            streams = [llm.stream(ids(PROMPT[:length]), greedy(60)) for length in (2, 3)]
            for _ in range(pause):
                for stream in streams:
                    next(stream)
            speculator.num_drafts = 1
            for stream in streams:
                list(stream)
        return rounds

    found = drafts(20, max_num_batched_tokens=5)
    assert found and found == drafts(20)


def test_a_stop_within_accepted_drafts_cuts_everything_there(load):
    """The second step of each prompt gives its tokens 1 to 4, if all drafts are right."""
    with load("mtp") as llm:
        rounds, stopped = watch_drafts(llm._engine), 0
        for first in range(3, 60):
            rounds.clear()
            tokens = complete(llm, [first], greedy(5)).token_ids
            if rounds[0][2] == 3 and tokens[2] not in tokens[:2]:
                cut = complete(llm, [first], greedy(5, logprobs=0, stop_token_ids=[tokens[2]]))
                assert (cut.token_ids, len(cut.logprobs), cut.finish_reason) == (tokens[:3], 3, "stop")
                stopped += 1
        prompts = [ids([first]) for first in range(3, 60)]
        stops = [
            greedy(9, stop=made.text[2:4] or "x", logprobs=0)
            for made in (o.outputs[0] for o in llm.generate(prompts, greedy(9)))
        ]
        found = results(llm, prompts, stops)
    with load() as llm:
        assert stopped and found == results(llm, prompts, stops)


@pytest.mark.parametrize("method", METHODS)
def test_a_grammar_rejects_a_draft_that_it_forbids(load, method):
    params = [
        SamplingParams(temperature=0, max_tokens=50, structured_outputs=StructuredOutputsParams(regex="[A-Za-z]{40}"))
    ] * len(PROMPTS)
    with load(method) as llm:
        rounds, found = watch_drafts(llm._engine), results(llm, params=params)
    with load() as llm:
        assert found == results(llm, params=params)
    assert all(text.isalpha() and len(text) == 40 for _, _, text, *_ in found)
    assert {0} < {accepted for *_, accepted in rounds}


def test_drafts_stop_at_the_end_of_the_context(load):
    with load("mtp", 5, max_model_len=48, num_gpu_blocks_override=3) as llm:
        assert len(complete(llm, PROMPT[:30], greedy(None)).token_ids) == 18 and all_pages_are_free(llm)


def test_the_real_model_copies_a_text_in_few_steps_with_ngram():
    text = "def area(width, height):\n    return width * height\n\n" * 3 + "def area("
    with LLM(REAL_MODEL, quantization="wint8", speculative_config={"method": "ngram", "adaptive": False}) as llm:
        found, acceptance = llm.generate(text, greedy(13))[0].outputs[0].text, llm._engine.speculator.stats
    assert found.startswith("width, height):\n    return width * height") and acceptance.accepted >= 6


@seeded
@given(
    st.lists(st.sampled_from([0, 1, 256, 257, 65536]), min_size=1, max_size=30), st.integers(1, 3), st.integers(0, 4)
)
def test_ngram_continues_the_latest_match_of_the_longest_ending(tokens, least, more):
    """These tokens' bytes also match across their borders."""
    ends = range(1, len(tokens))
    matches = [
        (n, end)
        for n in range(least, least + more + 1)
        for end in ends
        if n <= end and tokens[end - n : end] == tokens[-n:]
    ]
    expected = (tokens[max(matches)[1] :] * 5)[:5] if matches else []
    assert continuation(array("i", tokens), range(least, least + more + 1), 5) == expected


def controller_efficiency(acceptance_rates, step_cost, num_sequences=1, max_drafts=5):
    """Simulates a phase for each acceptance rate, and returns the last one's speed over the best fixed length's."""
    controller = DraftLengthController(max_drafts)
    rng = random.Random(0)
    num_drafts = max_drafts

    def simulate_outcome(rate):
        num_accepted = 0
        while num_accepted < num_drafts and rng.random() <= rate:
            num_accepted += 1
        return DraftOutcome(num_accepted, had_rejection=num_accepted < num_drafts)

    for rate in acceptance_rates:
        tokens = seconds = 0
        for _ in range(1500):
            outcomes = {index: simulate_outcome(rate) for index in range(num_sequences)}
            controller.record_outcomes(outcomes)
            noisy_seconds = step_cost(num_drafts) * rng.choice([1, 1, 1.1, 3])
            controller.record_step_time(num_sequences, num_drafts * num_sequences, noisy_seconds)
            tokens += sum(outcome.num_accepted for outcome in outcomes.values()) / num_sequences + 1
            seconds += step_cost(num_drafts)
            num_drafts = controller.choose_draft_length()

    def speed_with_fixed(length):
        return sum(rate**position for position in range(length + 1)) / step_cost(length)

    return tokens / seconds / max(map(speed_with_fixed, range(max_drafts + 1)))


@pytest.mark.parametrize("acceptance_rates", [[0], [0.3], [0.7], [1], [0, 0.9], [0.9, 0]], ids=str)
@pytest.mark.parametrize(("sequences", "cost_per_draft"), [(1, 0.12), (1, 0.4), (32, 0.9)])
def test_the_controller_comes_close_to_the_best_fixed_count(acceptance_rates, sequences, cost_per_draft):
    assert controller_efficiency(acceptance_rates, lambda count: 1 + cost_per_draft * count, sequences) > 0.93


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({}, "speculative_config: method is missing"),
        ({"method": "eagle"}, "expected one of 'mtp', 'ngram', 'draft_model'"),
        ({"method": "ngram", "num_tokens": 2}, "the key 'num_tokens'; the method ngram takes method, num_spec"),
        ({"method": "ngram", "model": "other"}, "the key 'model'"),
        ({"method": "ngram", "num_speculative_tokens": 0}, "from 1 to 64"),
        ({"method": "ngram", "prompt_lookup_min": 5, "prompt_lookup_max": 3}, "prompt_lookup_min is 5"),
        ({"method": "draft_model"}, "model is missing"),
        ({"model": "./absent"}, "neither a folder"),
        ({"method": "mtp"}, "this llama has none; use ngram or draft_model"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_a_bad_config_is_refused_by_name(checkpoint, config, message):
    with pytest.raises(EngineError, match=message):
        LLM(checkpoint(), speculative_config=config)


def test_a_budget_without_room_for_the_drafts_is_refused(load):
    with pytest.raises(EngineError, match="need 32 tokens, but max_num_batched_tokens is 16"):
        load("ngram", max_num_seqs=8, max_num_batched_tokens=16)


def test_a_draft_model_of_another_vocabulary_is_refused(checkpoint, folder):
    edit_json(folder / "tokenizer.json", model={"vocab": {"a": 0}})
    with pytest.raises(EngineError, match="has a different vocabulary"):
        LLM(checkpoint(), speculative_config={"model": folder})


def test_a_draft_model_that_numbers_the_same_tokens_differently_is_refused(checkpoint, folder):
    model = json.loads((folder / "tokenizer.json").read_text())["model"]
    model["vocab"] |= {"a": model["vocab"]["b"], "b": model["vocab"]["a"]}
    edit_json(folder / "tokenizer.json", model=model)
    with pytest.raises(EngineError, match="has a different vocabulary"):
        LLM(checkpoint(), speculative_config={"model": folder})


@pytest.mark.parametrize("vocab_size", [200, 600])
def test_a_draft_model_may_have_fewer_or_more_rows_of_vocabulary(checkpoint, tmp_path, vocab_size):
    config = {"model": CASES["llama"].but(vocab_size=vocab_size).write(tmp_path), "adaptive": False}
    with LLM(checkpoint(), dtype="float32", speculative_config=config) as llm:
        assert complete(llm, PROMPT, greedy(12)).token_ids == oracle("families")["llama"]["greedy"]


def test_bench_reports_acceptance(tmp_path):
    folder = write_drafting(tmp_path, DEEPSEEK.but(max_position_embeddings=1024))
    flags = "--rounds=1", "--skip-tokenizer-init", "--speculative-config", '{"method": "mtp", "adaptive": false}'
    acceptance = json.loads(run_engine("bench", folder, *flags, "--format=json").stdout)["acceptance"]
    assert 0 < acceptance["accepted"] < acceptance["drafted"]
    report = run_engine("bench", folder, *flags).stdout
    assert f"{acceptance['accepted']} of {acceptance['drafted']} draft tokens were accepted" in report


def test_a_server_of_two_ranks_shows_acceptance_in_its_metrics(load, models):
    with load("mtp", tensor_parallel_size=2) as llm:
        text, acceptance = complete(llm, PROMPT, greedy(40)).text, llm._engine.speculator.stats
    flags = "--tensor-parallel-size=2", "--threads=1", '--speculative-config={"method": "mtp", "adaptive": false}'
    with serve(models[0], *flags) as server:
        body = {"prompt": PROMPT, "max_tokens": 40, "temperature": 0, "ignore_eos": True}
        assert server.ask("/v1/completions", body).json["choices"][0]["text"] == text
        names = "drafts", "draft_tokens", "accepted_tokens"
        assert tuple(server.metric(f"spec_decode_num_{name}_total") for name in names) == astuple(acceptance)


def test_a_step_that_its_drafts_make_too_large_raises_before_it_reaches_the_kernels(load, monkeypatch):
    with load("ngram", max_num_seqs=1, max_num_batched_tokens=4) as llm:
        proposer = llm._engine.speculator.proposer
        monkeypatch.setattr(proposer, "propose", lambda max_drafts: dict.fromkeys(max_drafts, (5, 5, 5, 5)))
        with pytest.raises(RuntimeError, match="a step has 5 tokens with its draft tokens, but the buffers hold 4"):
            complete(llm, PROMPT, greedy(12))
